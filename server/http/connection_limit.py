"""Keeps clients' connections from taking the file descriptors that the server itself needs, as for a new worker."""

import contextlib
import math
import resource
import time
from collections import OrderedDict
from typing import Protocol

import structlog
from starlette.types import ASGIApp, Receive, Scope, Send

from server.errors import ApiError
from server.http.reply import error_reply

log = structlog.get_logger()

_RESERVE = 128  # for the event loop, child processes and files; Ray's client takes the most
_LARGEST_LIMIT = 1 << 20
_WARNING_SECONDS = 60


def raise_descriptor_limit() -> int:
    """Raises the soft limit as far as the hard one allows, and returns it. Child processes inherit it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _LARGEST_LIMIT if hard == resource.RLIM_INFINITY else min(hard, _LARGEST_LIMIT)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return max(soft, wanted)
    with contextlib.suppress(OSError, ValueError):  # a system may have a lower ceiling of its own
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


class Connection(Protocol):
    """What the limit needs of an HTTP connection or a WebSocket."""

    def shed(self) -> None:
        """Closes the connection at once, to make room for another."""


class ConnectionLimit:
    """Counts the open connections, and past the limit closes the idle one that has been silent longest.

    A connection is idle unless a whole request of its own awaits a reply.
    """

    def __init__(self, descriptors: int) -> None:
        self._descriptors = descriptors
        self._most = max(descriptors // 2, descriptors - _RESERVE)
        self._most_busy = self._most - max(1, self._most // 16)  # the rest is for probes, and to be told so
        self._idle: OrderedDict[Connection, None] = OrderedDict()
        self._busy: set[Connection] = set()
        self._shed = 0
        self._refused = 0
        self._warned = -math.inf

    def opened(self, connection: Connection) -> None:
        self._idle[connection] = None
        if len(self._idle) + len(self._busy) > self._most:
            longest_silent, _ = self._idle.popitem(last=False)
            longest_silent.shed()
            self._shed += 1
            self._warn()

    def heard(self, connection: Connection) -> None:
        """Notes that bytes have come from a connection."""
        if connection in self._idle:
            self._idle.move_to_end(connection)

    def admits_work(self) -> bool:
        """Whether there is room for another busy connection. If not, the refusal is counted."""
        crowded = len(self._busy) >= self._most_busy
        if crowded:
            self._refused += 1
            self._warn()
        return not crowded

    def asked(self, connection: Connection) -> None:
        """Notes that a connection's request has arrived whole, which makes it busy."""
        if connection in self._idle:
            del self._idle[connection]
            self._busy.add(connection)

    def answered(self, connection: Connection) -> None:
        """Notes that a connection's reply has gone out, which makes it idle."""
        if connection in self._busy:
            self._busy.remove(connection)
            self._idle[connection] = None

    def closed(self, connection: Connection) -> None:
        self._idle.pop(connection, None)
        self._busy.discard(connection)

    def _warn(self) -> None:
        if time.monotonic() - self._warned >= _WARNING_SECONDS:
            self._warned = time.monotonic()
            message = (
                f"The limit of {self._descriptors} open files allows {self._most} connections, and they are in use. So "
                f"far {self._shed} idle ones were closed and {self._refused} requests refused. Raise the hard limit, "
                "as with ulimit -Hn."
            )
            log.warning("connections_full", message=message, limit=self._most, shed=self._shed, refused=self._refused)


def crowded_error() -> ApiError:
    """The refusal of a request for which the limit on connections leaves no room."""
    message = "The server has as many requests open as its limit on open files allows. Try again shortly."
    return ApiError(429, message, code="queue_full")


def refuse_crowded(app: ASGIApp) -> ASGIApp:
    """Middleware that refuses the requests which their connection marked as `crowded` when their headers arrived."""

    async def checked(scope: Scope, receive: Receive, send: Send) -> None:
        answer = app
        if scope["state"].get("crowded"):
            answer = error_reply(scope, crowded_error(), {"connection": "close"})
        await answer(scope, receive, send)

    return checked
