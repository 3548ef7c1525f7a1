"""Rewrite `initialize` for both peers. Both get version 1, since version 2 has no `fs/*` to intercept."""

from acp_server.protocol.acp import PROTOCOL_VERSION
from acp_server.protocol.jsonrpc import (
    INTERNAL_ERROR,
    Message,
    build_error_response,
    filter_objects,
    get_object,
)
from acp_server.settings import Settings

_TERMINAL_AUTH_KEY = "terminal-auth"
_AUTH_REQUIRED = -32000
_NO_BROWSER_HINT = (
    "(acp-server: no browser opens from the sandbox. To log in with one, "
    "run the agent once in a terminal, without acp-server.)"
)


def convert_to_version_1(params: Message) -> Message:
    """Translate the client's `params` from the version 2 field names to those of version 1."""
    translated = dict(params)
    if "clientInfo" not in params and "info" in params:
        translated["clientInfo"] = translated.pop("info")
    if "clientCapabilities" not in params and "capabilities" in params:
        capabilities = get_object(translated.pop("capabilities"))
        auth = get_object(capabilities, "auth")
        translated["clientCapabilities"] = {
            # Version 2 makes these two capabilities mandatory, so clients do not advertise them.
            "plan": {},
            "session": {"configOptions": {"boolean": {}}},
            "terminal": False,
            "auth": auth | {"terminal": auth.get("terminal") is not None},
            **{
                name: capabilities[name]
                for name in ("elicitation", "_meta")
                if capabilities.get(name) is not None
            },
        }
    return translated | {"protocolVersion": PROTOCOL_VERSION}


def build_agent_params(params: Message, settings: Settings) -> Message:
    """Return the client's `params` with acp-server's `fs` capabilities."""
    capabilities = get_object(params, "clientCapabilities") | {"fs": settings.get_fs_capabilities()}
    if settings.sandbox:
        # The client would run the agent's commands, and a login command of its choice, outside the sandbox.
        capabilities["terminal"] = False
        if _TERMINAL_AUTH_KEY in get_object(capabilities, "_meta"):
            capabilities["_meta"] = capabilities["_meta"] | {_TERMINAL_AUTH_KEY: False}
    return params | {"clientCapabilities": capabilities}


def rewrite_initialize_response(response: Message, settings: Settings) -> Message | None:
    """Return a replacement for the agent's `response`, or None to forward it unchanged."""
    if "result" not in response:
        return None
    result = get_object(response, "result")
    if result.get("protocolVersion") != PROTOCOL_VERSION:
        cause = f"The agent does not support ACP version {PROTOCOL_VERSION}, which acp-server requires"
        return build_error_response(response["id"], INTERNAL_ERROR, cause)
    if settings.sandbox and "authMethods" in result:
        methods = [
            _add_browser_hint(_strip_login_command(method))
            for method in filter_objects(result["authMethods"])
        ]
        return response | {"result": result | {"authMethods": methods}}
    return None


def add_login_hint(response: Message, settings: Settings) -> Message | None:
    """Add a hint to an authentication error, since no session exists to show one. Otherwise return None."""
    error = get_object(response, "error")
    if not settings.sandbox or error.get("code") != _AUTH_REQUIRED:
        return None
    return response | {"error": error | {"message": f"{error.get('message', '')} {_NO_BROWSER_HINT}"}}


def _add_browser_hint(method: Message) -> Message:
    """Any login method may open a browser, but a terminal login can print the URL instead."""
    if method.get("type") in ("terminal", "env_var"):
        return method
    return method | {"description": f"{method.get('description') or ''} {_NO_BROWSER_HINT}".lstrip()}


def _strip_login_command(method: Message) -> Message:
    """Remove the fields of `method` that would make the editor run agent code outside the sandbox.

    For a terminal login, the editor runs acp-server's command line again. `args` are appended to the agent's
    command, so they apply inside the sandbox. `env` would apply to acp-server, so it is removed.
    """
    stripped = {name: value for name, value in method.items() if name != "env"}
    if _TERMINAL_AUTH_KEY in get_object(method, "_meta"):
        stripped["_meta"] = {
            name: value for name, value in method["_meta"].items() if name != _TERMINAL_AUTH_KEY
        }
    return stripped


def uses_editor_buffers(params: Message, settings: Settings) -> bool:
    """Use the editor for both reads and writes, or neither: disk content must not overwrite a buffer."""
    capabilities = get_object(params, "clientCapabilities", "fs")
    can_read_and_write = (
        capabilities.get("readTextFile") is True and capabilities.get("writeTextFile") is True
    )
    return can_read_and_write and settings.files == "auto" and settings.reads != "local"
