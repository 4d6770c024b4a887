"""Gives each request an id, which goes into its reply's headers and into its line in the log."""

import logging
import re
import time
import uuid
from collections.abc import Callable
from typing import Any

import structlog
from starlette.types import ASGIApp, Message, Receive, Scope, Send

log = structlog.get_logger()

_PLAIN_ID = re.compile(rb"[\w.:/=+@-]{1,128}")  # nothing that means anything to a header, a terminal or a page
LOG_FIELDS = "octavo.log"


def log_fields(scope: Scope) -> dict[str, Any]:
    """What the request's line in the log will hold. A route may add to it, but never a caller's text."""
    fields: dict[str, Any] = scope[LOG_FIELDS]
    return fields


class RequestLog:
    """The outermost middleware, so that even the reply to an internal error carries the id."""

    def __init__(self, app: ASGIApp, count_reply: Callable[[str, int], None]) -> None:
        self._app = app
        self._count_reply = count_reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.monotonic()
        request_id = next((value for name, value in scope["headers"] if name == b"x-request-id"), b"")
        if not _PLAIN_ID.fullmatch(request_id):
            request_id = b"req_" + uuid.uuid4().hex.encode()
        fields = scope[LOG_FIELDS] = {"request_id": request_id.decode(), "status": 500}

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                fields["status"] = message["status"]
                # OpenAI's SDKs read the first, and Anthropic's the second.
                message["headers"] = [*message["headers"], (b"x-request-id", request_id), (b"request-id", request_id)]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception:
            log.exception("request_failed", message="A request met an internal error.", request_id=fields["request_id"])
        self._count_reply(getattr(scope.get("route"), "path", "other"), fields["status"])
        method, path = scope["method"], scope["path"][:200]
        # Probes and the web page's polls would drown the rest.
        routine = method in ("GET", "HEAD") and fields["status"] == 200
        log.log(
            logging.DEBUG if routine else logging.INFO,
            "request",
            message=f"{method} {path}",
            **fields,
            seconds=round(time.monotonic() - started, 3),
        )
