"""Import the JSON-RPC layer of pygls without its LSP types, which would triple the start-up time."""

import sys

_LSP_MODULES = ("lsprotocol", "pygls.lsp", "pygls.protocol.language_server")

_previous_mode, _previous_filter = sys.get_lazy_imports(), sys.get_lazy_imports_filter()
sys.set_lazy_imports_filter(lambda importer, name, *_: name.startswith(_LSP_MODULES))
sys.set_lazy_imports("all")
try:
    from pygls.exceptions import JsonRpcException, JsonRpcRequestCancelled
    from pygls.protocol import JsonRPCProtocol
finally:
    sys.set_lazy_imports(_previous_mode)
    sys.set_lazy_imports_filter(_previous_filter)

__all__ = ["JsonRPCProtocol", "JsonRpcException", "JsonRpcRequestCancelled"]
