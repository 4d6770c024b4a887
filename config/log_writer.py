"""Writes the log's lines from a thread of its own, so that a full disk or an unread pipe stops nobody."""

import os
import select
import threading
from collections import deque
from collections.abc import Callable

_BACKLOG_BYTES = 4 << 20
_FLUSH_SECONDS = 1


class LogWriter:
    """A line is dropped if it cannot be written, or if too many wait. The next to get through follows a notice."""

    def __init__(self, descriptor: int, notice: Callable[[int, str], str]) -> None:
        """`notice` words the line that says how many were dropped, and why."""
        self.dropped = 0
        self._descriptor, self._notice = descriptor, notice
        self._lines: deque[bytes] = deque()  # the first is being written
        self._bytes = self._told = 0
        self._cause = ""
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
        self.dropped, self._cause = self.dropped + 1, cause

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._lines)
                data, untold = self._lines[0], self.dropped - self._told
            try:
                if untold:
                    self._send(f"{self._notice(untold, self._cause)}\n".encode())
                    self._told += untold
                self._send(data)
            except OSError as error:
                with self._changed:
                    self._drop(f"it could not be written ({error.strerror})")
            with self._changed:
                self._bytes -= len(self._lines.popleft())
                self._changed.notify_all()

    def _send(self, data: bytes) -> None:
        """One write for each line, so that the lines of two processes never mix."""
        data = b"\n" * self._torn + data
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
                self._torn = bool(data)
            except BlockingIOError:  # whoever shares the descriptor may have made it non-blocking
                writable = select.poll()
                writable.register(self._descriptor, select.POLLOUT)
                writable.poll()
