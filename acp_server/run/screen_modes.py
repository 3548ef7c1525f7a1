"""Tracks the terminal modes that a program sets, in order to reset those that remain when it exits."""

import re

_MODE_SEQUENCE = re.compile(
    rb"\x1b\[(?:\?([0-9;]{1,60})([hl])|([<>][0-9]{0,4})u|>4;?([0-9]?)m|([0-9;:]{0,60})m)"
)
_MAX_SEQUENCE_LENGTH = 64
# Cursor keys, mouse tracking, focus reporting, alternate screen, bracketed paste and synchronized output.
_OFF_BY_DEFAULT = {1, 9, 47, 1000, 1002, 1003, 1004, 1005, 1006, 1015, 1016, 1047, 1049, 2004, 2026, 2031}
_ON_BY_DEFAULT = {7, 25}  # auto-wrap and cursor visibility


class ScreenModes:
    def __init__(self) -> None:
        self._changed_modes: dict[int, None] = {}  # modes that differ from their default, oldest first
        self._keyboard_stack_depth = 0  # kitty keyboard protocol
        self._modify_other_keys = False  # xterm's modifyOtherKeys
        self._is_styled = False
        self._tail = b""

    def feed(self, output: bytes) -> None:
        output, end = self._tail + output, 0
        for match in _MODE_SEQUENCE.finditer(output):
            numbers, state, keyboard, other_keys, style = match.groups()
            end = match.end()
            if numbers:
                for number in map(int, filter(None, numbers.split(b";"))):
                    self._changed_modes.pop(number, None)
                    if number in (_OFF_BY_DEFAULT if state == b"h" else _ON_BY_DEFAULT):
                        self._changed_modes[number] = None
            elif keyboard:
                delta = 1 if keyboard.startswith(b">") else -int(keyboard[1:] or 1)
                self._keyboard_stack_depth = max(0, self._keyboard_stack_depth + delta)
            elif other_keys is not None:
                self._modify_other_keys = other_keys not in (b"", b"0")
            else:
                self._is_styled = bool(style.strip(b"0"))
        self._tail = output[max(end, len(output) - _MAX_SEQUENCE_LENGTH) :]

    def build_reset_sequence(self) -> bytes:
        """Return the escape sequences that reset the terminal; empty if the program has already reset it."""
        keyboard_reset = b"\x1b[<%du" % self._keyboard_stack_depth if self._keyboard_stack_depth else b""
        modes = [
            b"\x1b[?%d%c" % (mode, b"h" if mode in _ON_BY_DEFAULT else b"l")
            for mode in reversed(self._changed_modes)
        ]
        return b"".join(
            [keyboard_reset, b"\x1b[>4m" * self._modify_other_keys, *modes, b"\x1b[m" * self._is_styled]
        )
