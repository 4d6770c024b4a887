"""Gives each request a caller with an id, and at its end a line in the log and a count, whichever way it came in."""

import contextlib
import logging
import re
import time
import uuid
from collections.abc import Iterator

import structlog
from prometheus_client import Counter
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from server.errors import ApiError, internal_error
from server.inference.api_caller import ApiCaller

log = structlog.get_logger()

_PLAIN_ID = re.compile(r"[\w.:/=+@-]{1,128}", re.ASCII)  # nothing that means anything to a header, a terminal or a page
_SWITCHING_PROTOCOLS = 101
_OPENINGS = ("http.response.start", "websocket.http.response.start", "websocket.accept")


def new_request_id() -> str:
    return f"req_{uuid.uuid4().hex}"


def caller_of(scope: Scope) -> ApiCaller:
    """The caller of an HTTP request or of a WebSocket's handshake."""
    caller: ApiCaller = scope["state"]["caller"]
    return caller


class RequestLog:
    """Logs and counts the requests of one server."""

    def __init__(self) -> None:
        self.replies = Counter(
            "octavo:http_requests", "Replies, by how they ended.", ["route", "status"], registry=None
        )
        self.unfinished = 0  # POSTs, which a server that is stopping waits for. Probes and polls must not prolong that.

    @contextlib.contextmanager
    def recording(self, caller: ApiCaller) -> Iterator[None]:
        """Records a request that did not come over HTTP as a POST to its path. Any error leaves it as an ApiError."""
        self.unfinished += 1
        try:
            with logging_errors(caller):
                yield
            caller.log.setdefault("status", 200)
        finally:
            self.unfinished -= 1
            self.write(caller, "POST", route=caller.path)

    def write(self, caller: ApiCaller, method: str, route: str) -> None:
        """Logs and counts a request that has ended. `route` is a route's pattern, never a caller's own path."""
        status = caller.log.setdefault("status", 500)
        self.replies.labels(route, status).inc()
        is_routine = method in ("GET", "HEAD") and status == 200  # probes and the web page's polls would drown the rest
        log.log(
            logging.DEBUG if is_routine else logging.INFO,
            "request",
            message=f"{method} {caller.path[:200]}",
            **caller.log,
            seconds=round(time.monotonic() - caller.arrived, 3),
        )


@contextlib.contextmanager
def logging_errors(caller: ApiCaller) -> Iterator[None]:
    """Notes an error for the caller's line in the log. An internal one is logged in full, and becomes a 500."""
    try:
        yield
    except ApiError as error:
        caller.log["status"] = error.status
        if error.code:
            caller.log["code"] = error.code
        raise
    except Exception:
        _log_failure(caller)
        caller.log["status"] = 500
        raise internal_error() from None


class CallerMiddleware:
    """Makes the caller of each HTTP request, and records the request.

    It is the outermost middleware, so that even the reply to an internal error carries the request's id.
    """

    def __init__(self, app: ASGIApp, request_log: RequestLog) -> None:
        self._app = app
        self._log = request_log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given_id = Headers(scope=scope).get("x-request-id", "")
        caller = ApiCaller(given_id if _PLAIN_ID.fullmatch(given_id) else new_request_id(), path=scope["path"])
        scope.setdefault("state", {})["caller"] = caller
        method = scope.get("method", "GET")  # a WebSocket's handshake has none

        async def send_to_caller(message: Message) -> None:
            if message["type"] in _OPENINGS:
                caller.log["status"] = message.get("status", _SWITCHING_PROTOCOLS)
                message["headers"] = [*message.get("headers", ()), *_headers_for(caller)]
                if scope["type"] == "websocket":  # whose messages are requests of their own
                    self._log.write(caller, method, route="other")
            # Sending lets other tasks run only while the socket is full, so only then is the caller seen blocked.
            caller.is_blocked = True
            try:
                await send(message)
            finally:
                caller.is_blocked = False

        if method == "POST":
            self._log.unfinished += 1
        try:
            await self._app(scope, receive, send_to_caller)
        except Exception:
            _log_failure(caller)
        finally:
            if method == "POST":
                self._log.unfinished -= 1
        if scope["type"] == "http":
            self._log.write(caller, method, route=getattr(scope.get("route"), "path", "other"))


def _headers_for(caller: ApiCaller) -> list[tuple[bytes, bytes]]:
    """The headers that identify a reply. OpenAI's SDKs read the first, and Anthropic's the second."""
    request_id = caller.request_id.encode()
    headers = [(b"x-request-id", request_id), (b"request-id", request_id)]
    if replica := caller.log.get("replica"):
        headers.append((b"x-octavo-replica", replica.encode()))
    return headers


def _log_failure(caller: ApiCaller) -> None:
    log.exception("request_failed", message="A request met an internal error.", request_id=caller.request_id)
