"""Hides the user's clipboard from the command. Some terminals send it to any program that queries it."""

import re

_RESPONSE_PREFIXES = (b"\x1b]52;", b"\x1b]5522;")  # xterm and kitty
_RESPONSE_START = re.compile(b"|".join(map(re.escape, _RESPONSE_PREFIXES)))
# BEL or ESC. Any other control character terminates a prefix that was typed manually.
_RESPONSE_END = re.compile(rb"[\x00-\x1f]")
_MAX_PREFIX_LENGTH = max(map(len, _RESPONSE_PREFIXES))


class ClipboardFilter:
    """Strips the payload of clipboard responses. It never delays input: a lone Escape must arrive at once."""

    def __init__(self) -> None:
        self._tail = b""
        self._is_in_response = False

    def apply(self, data: bytes) -> bytes:
        buffer, position, search_from = self._tail + data, len(self._tail), 0
        output: list[bytes] = []
        while True:
            if self._is_in_response:
                if not (end := _RESPONSE_END.search(buffer, position)):
                    self._tail = b""
                    return b"".join(output)
                self._is_in_response = False
                position = search_from = end.start()
            if not (start := _RESPONSE_START.search(buffer, search_from)):
                self._tail = buffer[search_from:][-_MAX_PREFIX_LENGTH:]
                return b"".join([*output, buffer[position:]])
            output.append(buffer[position : start.end()])
            self._is_in_response, position = True, start.end()
