"""The notices of `run`. They are buffered until the command exits, because it is using the terminal."""

import contextlib
import logging
import re

from acp_server.printable import escape_unprintable
from acp_server.session.notices import Denial, NoticeQueue
from acp_server.session.notifier import Notifier

_MAX_PARAGRAPHS = 1000
_SPAN_OR_BOLD = re.compile(r"(`+).+?\1|\*\*")


class StderrNotifier(Notifier, logging.Handler):
    """Writes notices to stderr. It is also the log handler, so that warnings are buffered too."""

    def __init__(self) -> None:
        super().__init__()
        self._is_buffering = False
        self._seen_paragraphs: set[str] = set()  # several turns may produce the same notice
        self._pending: list[str] = []

    def send_notice(self, markdown: str) -> None:
        for paragraph in filter(None, markdown.replace("\n\n- ", "\n- ").split("\n\n")):
            if paragraph not in self._seen_paragraphs and len(self._seen_paragraphs) < _MAX_PARAGRAPHS:
                self._seen_paragraphs.add(paragraph)
                self._pending.append("\n  ".join(map(_to_plain_text, paragraph.split("\n"))))
        if not self._is_buffering:
            self.flush_notices()

    def emit(self, record: logging.LogRecord) -> None:
        self.send_notice(self.format(record))

    def start_buffering(self) -> None:
        """Buffer all notices until the next call to `flush_notices`."""
        self._is_buffering = True

    def flush_notices(self) -> None:
        self._is_buffering, texts, self._pending = False, self._pending, []
        with contextlib.suppress(OSError), open(2, "w", errors="backslashreplace", closefd=False) as stderr:
            stderr.writelines(f"acp-server: {text}\n" for text in texts)


def _to_plain_text(markdown: str) -> str:
    """Strip bold markers. Code spans are kept, because they delimit names and commands."""
    return escape_unprintable(_SPAN_OR_BOLD.sub(lambda match: match[0] if match[1] else "", markdown))


class RunNoticeQueue(NoticeQueue):
    """Collects denials per turn for the history, and across all turns for one report to the user."""

    def __init__(self) -> None:
        super().__init__()
        self._run_notices = NoticeQueue()

    def add_denial(self, refusal: Denial, key: object = None) -> None:
        super().add_denial(refusal, key)
        self._run_notices.add_denial(refusal, key)

    def remove_denial(self, key: object) -> None:
        super().remove_denial(key)
        self._run_notices.remove_denial(key)

    def add_notice(self, markdown: str) -> None:
        self._run_notices.add_notice(markdown)

    def pop_message(self) -> str:
        super().pop_message()
        return ""

    def pop_run_message(self) -> str:
        return self._run_notices.pop_message()
