"""Replaces standard streams that are redirected to files with pipes.

Through /proc, a command can reopen any of its file descriptors, and so write to a file that it received
read-only.
"""

import fcntl
import logging
import os
import stat
import struct
import termios
import threading

_CHUNK_BYTES = 65536

log = logging.getLogger("acp_server")


class FileRedirections:
    def __init__(self) -> None:
        self.streams: dict[int, int] = {}  # the command's pipe fd, by redirected standard fd
        self.failed = False
        self._writers: list[threading.Thread] = []
        self._offset = 0  # file offset up to which stdin has been copied to its pipe
        for fd in filter(_is_file, (0, 1, 2)):
            if fd == 2 and 1 in self.streams and os.path.sameopenfile(1, 2):
                self.streams[2] = self.streams[1]  # a shared pipe preserves the order of stdout and stderr
            elif fd == 0:
                self.streams[0], sink = os.pipe()
                self._offset = os.lseek(0, 0, os.SEEK_CUR)
                threading.Thread(target=self._copy_input, args=[sink], daemon=True).start()
            else:
                source, self.streams[fd] = os.pipe()
                self._writers.append(
                    threading.Thread(target=self._copy_output, args=[source, fd], daemon=True)
                )
                self._writers[-1].start()

    def close(self) -> None:
        """Call after the command has exited. Rewinds stdin to the first unread byte."""
        for fd in {pipe_fd for standard_fd, pipe_fd in self.streams.items() if standard_fd != 0}:
            os.close(fd)
        for writer in self._writers:
            writer.join()
        if 0 in self.streams:
            (unread_bytes,) = struct.unpack("i", fcntl.ioctl(self.streams[0], termios.FIONREAD, bytes(4)))
            os.lseek(0, max(self._offset - unread_bytes, 0), os.SEEK_SET)

    def _copy_input(self, sink: int) -> None:
        try:
            # A pipe write of one page is atomic, so `_offset` is accurate while the write blocks.
            while page := os.pread(0, 4096, self._offset):
                self._offset += os.write(sink, page)
        except OSError as error:
            self._report_failure("read the input", error)
        os.close(sink)

    def _copy_output(self, source: int, fd: int) -> None:
        try:
            while chunk := os.read(source, _CHUNK_BYTES):
                while chunk:
                    chunk = chunk[os.write(fd, chunk) :]
        except OSError as error:
            self._report_failure("write the output", error)
        os.close(source)

    def _report_failure(self, action: str, error: OSError) -> None:
        self.failed = True
        log.error("cannot %s: %s", action, error.strerror)


def _is_file(fd: int) -> bool:
    mode = os.fstat(fd).st_mode
    return stat.S_ISREG(mode) or stat.S_ISDIR(mode) or stat.S_ISBLK(mode)
