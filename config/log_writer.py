"""Writes the log's lines from a thread of its own, so that a full disk or an unread pipe stops nobody."""

import os
import select
import threading
from collections import deque
from collections.abc import Callable

_BACKLOG_BYTES = 4 << 20
_FLUSH_SECONDS = 1


class LogWriter:
    """A queue of lines for a file descriptor, which never blocks its callers.

    A line is dropped if it cannot be written, or if too many wait. The next to get through follows a notice.
    """

    def __init__(self, descriptor: int, notice: Callable[[int, str], str]) -> None:
        """`notice` words the line that says how many were dropped, and why."""
        self.dropped = 0
        self._descriptor = descriptor
        self._notice = notice
        self._lines: deque[bytes] = deque()  # the first is being written
        self._bytes = 0  # of those lines
        self._reported = 0  # how many of the dropped lines a notice has counted
        self._cause = ""  # of the latest drop
        self._torn = False  # the last write ended within a line
        self._changed = threading.Condition()
        threading.Thread(target=self._run, name="log", daemon=True).start()

    def write(self, line: str) -> None:
        data = f"{line}\n".encode(errors="backslashreplace")
        with self._changed:
            if self._bytes > _BACKLOG_BYTES:
                self._drop("it was not being read")
                return
            self._lines.append(data)
            self._bytes += len(data)
            self._changed.notify_all()

    debug = info = warning = error = critical = write  # as structlog calls it

    def flush(self) -> None:
        """Waits for the lines so far, but not for long."""
        with self._changed:
            self._changed.wait_for(lambda: not self._lines, _FLUSH_SECONDS)

    def _drop(self, cause: str) -> None:
        self.dropped += 1
        self._cause = cause

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._lines)
                data = self._lines[0]
                unreported = self.dropped - self._reported
            try:
                if unreported:
                    self._send(f"{self._notice(unreported, self._cause)}\n".encode())
                    self._reported += unreported
                self._send(data)
            except OSError as error:
                with self._changed:
                    self._drop(f"it could not be written ({error.strerror})")
            with self._changed:
                self._bytes -= len(self._lines.popleft())
                self._changed.notify_all()

    def _send(self, data: bytes) -> None:
        """Writes a line with one call where it can, so that the lines of two processes never mix."""
        if self._torn:
            data = b"\n" + data
        while data:
            try:
                written = os.write(self._descriptor, data)
                data = data[written:]
                self._torn = bool(data)
            except BlockingIOError:  # whoever shares the descriptor may have made it non-blocking
                writable = select.poll()
                writable.register(self._descriptor, select.POLLOUT)
                writable.poll()
