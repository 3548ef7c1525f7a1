"""Attach a classic BPF program to a socket. See SO_ATTACH_FILTER in socket(7)."""

import array
import socket
import struct
from collections.abc import Sequence

LOAD_BYTE, LOAD_WORD, JUMP_IF_EQUAL, RETURN = 0x30, 0x20, 0x15, 0x06

_SO_ATTACH_FILTER = 26


def attach_filter(receiver: socket.socket, instructions: Sequence[tuple[int, int, int, int]]) -> None:
    """Each instruction is an opcode, the jump offsets for true and for false, and an operand."""
    program = array.array("B", b"".join(struct.pack("HBBi", *instruction) for instruction in instructions))
    address, _ = program.buffer_info()
    receiver.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, struct.pack("HP", len(instructions), address))
