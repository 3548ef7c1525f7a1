"""A BPF program for bubblewrap's `--seccomp` that blocks system calls which namespaces do not isolate.

- The user's kernel keyrings store Kerberos tickets and some tools' tokens.
- A vsock connects a virtual machine, such as WSL 2, to its host, bypassing the proxy.
- io_uring can create such a socket without a system call that seccomp can inspect.

They fail with ENOSYS, as on a kernel built without them, so programs use their fallbacks.
"""

import errno
import os
import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple


class _SyscallNumbers(NamedTuple):
    """The system call numbers of one architecture."""

    add_key: int  # request_key and keyctl are the next two
    socket: int
    socketcall: int | None = None
    io_uring_setup: int = 425


# Keyed by the constants of linux/audit.h. All are little-endian.
_ARCHITECTURES = {
    0xC000003E: _SyscallNumbers(248, 41),  # X86_64
    0x40000003: _SyscallNumbers(286, 359, socketcall=102),  # I386, whose calls an x86-64 program can make too
    0xC00000B7: _SyscallNumbers(217, 198),  # AARCH64
    0x40000028: _SyscallNumbers(309, 281),  # ARM
    0xC00000F3: _SyscallNumbers(217, 198),  # RISCV64
    0xC0000102: _SyscallNumbers(217, 198),  # LOONGARCH64
    0xC0000015: _SyscallNumbers(269, 326, socketcall=102),  # PPC64LE
}
_X32_BIT = 0x40000000  # x32 makes x86-64's calls with this added
_AF_VSOCK = 40  # some builds of Python lack the constant
_SYS_SOCKET = 1  # socketcall's first argument; seccomp cannot read the family, which is in memory

# From linux/filter.h and linux/seccomp.h. An instruction is a code, how many instructions to skip if a
# comparison is true and if it is false, and a value.
_Instruction = tuple[int, int, int, int]
_LOAD, _AND, _IF_EQUAL, _RETURN = 0x20, 0x54, 0x15, 0x06
_LOAD_CALL, _LOAD_ARCHITECTURE, _LOAD_FIRST_ARGUMENT = ((_LOAD, 0, 0, offset) for offset in (0, 4, 16))
_ALLOW = (_RETURN, 0, 0, 0x7FFF0000)
_FAIL = (_RETURN, 0, 0, 0x00050000 | errno.ENOSYS)


def open_filter() -> BinaryIO:
    """On an architecture that is not listed, every call fails, so no agent starts."""
    program = [_LOAD_ARCHITECTURE]
    for architecture, syscalls in _ARCHITECTURES.items():
        program += _build_if_equal(architecture, *_build_checks(syscalls))
    program.append(_FAIL)
    read_fd, write_fd = os.pipe()
    with open(write_fd, "wb") as pipe:
        pipe.writelines(struct.pack("HBBI", *instruction) for instruction in program)
    return open(read_fd, "rb")


def _build_checks(syscalls: _SyscallNumbers) -> Iterator[_Instruction]:
    yield from (_LOAD_CALL, (_AND, 0, 0, _X32_BIT - 1))
    for syscall in (*range(syscalls.add_key, syscalls.add_key + 3), syscalls.io_uring_setup):
        yield from _build_if_equal(syscall, _FAIL)
    for syscall_number, argument in ((syscalls.socket, _AF_VSOCK), (syscalls.socketcall, _SYS_SOCKET)):
        if syscall_number:
            yield from _build_if_equal(
                syscall_number, _LOAD_FIRST_ARGUMENT, *_build_if_equal(argument, _FAIL), _ALLOW
            )
    yield _ALLOW


def _build_if_equal(value: int, *body: _Instruction) -> list[_Instruction]:
    return [(_IF_EQUAL, 0, len(body), value), *body]
