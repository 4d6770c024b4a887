"""Sends a reply over HTTP: as server-sent events, as one JSON body, or as an error in the caller's protocol."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import aclosing
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from server.background import spawn
from server.errors import ApiError, messages_error, openai_error
from server.http.request_log import caller_of
from server.http.sse import KEEP_ALIVE, STREAM_HEADERS, frame
from server.inference.api_caller import ApiCaller
from server.inference.models import PendingReply
from server.inference.reply import Reply

encode_json = msgspec.json.Encoder().encode

_BUFFERED_BYTES = 4 << 20
_JSON_HEADER = (b"content-type", b"application/json")
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}, 429: {"retry-after": "1"}}


class JsonResponse(Response):
    """A response whose content msgspec encodes, so that it may be a `Struct`."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return encode_json(content)


def error_reply(scope: Scope, error: ApiError, headers: Mapping[str, str] | None = None) -> Response:
    """The HTTP response that tells a request of an error, which is also noted for the log."""
    headers = {**_ERROR_HEADERS.get(error.status, {}), **(headers or {})}
    if any(name == b"expect" for name, _ in scope["headers"]):
        headers["connection"] = "close"  # the body may never come, and the next request would be read as it
    if error.code:
        caller_of(scope).log["code"] = error.code
    shape = messages_error if scope["path"].startswith("/v1/messages") else openai_error
    return JsonResponse(shape(error), error.status, headers)


class ReplyResponse(Response):
    """The HTTP response that carries a `Reply`."""

    def __init__(self, pending: PendingReply, keep_alive: float) -> None:
        """A stream that has been silent for `keep_alive` seconds gets a comment, unless that is 0."""
        super().__init__()
        self._pending = pending
        self._keep_alive = keep_alive

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        caller = caller_of(scope)
        watcher = spawn("client watch", _watch(receive, caller), lambda _: caller.left.set())
        try:
            async with self._pending as reply:
                if reply.streams:
                    await self._send_stream(reply, send)
                else:
                    await self._send_whole(reply, send, caller)
        finally:
            watcher.cancel()

    async def _send_whole(self, reply: Reply, send: Send, caller: ApiCaller) -> None:
        """Sends one JSON body. Logprobs can make it gigabytes long, and it then goes in chunks of unstated length."""
        body = bytearray()
        is_chunked = False
        try:
            async with aclosing(reply.whole()) as pieces:
                async for piece in pieces:
                    body += piece
                    if len(body) <= _BUFFERED_BYTES:
                        continue
                    if caller.left.is_set():
                        break
                    if not is_chunked:
                        await send({"type": "http.response.start", "status": 200, "headers": [_JSON_HEADER]})
                        is_chunked = True
                    await send({"type": "http.response.body", "body": bytes(body), "more_body": True})
                    body = bytearray()
        except ApiError as error:
            if not is_chunked:
                raise
            caller.log["status"] = error.status  # the header said 200, but the log tells how it ended
            return  # without the last chunk, so the connection is closed and the client sees a reply cut short
        if not is_chunked:
            headers = [(b"content-length", b"%d" % len(body)), _JSON_HEADER]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": bytes(body)})

    async def _send_stream(self, reply: Reply, send: Send) -> None:
        async with aclosing(reply.events()) as groups:
            events = await anext(groups)  # until here, an error can still have a status of its own
            await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
            if events:
                await send({"type": "http.response.body", "body": b"".join(map(frame, events)), "more_body": True})
            with _SilenceTimer(self._keep_alive, reply.wake) as silence:
                async for events in groups:
                    try:
                        body = b"".join(map(frame, events))
                    except Exception as error:  # the reply ends as on any other internal error
                        body = b"".join(map(frame, await groups.athrow(error)))
                    if body or silence.is_too_long:
                        silence.restart()
                        await send({"type": "http.response.body", "body": body or KEEP_ALIVE, "more_body": True})
        await send({"type": "http.response.body", "body": b""})


async def _watch(receive: Receive, caller: ApiCaller) -> None:
    """Waits for the client to close its connection. The request's body must have been read."""
    while (await receive())["type"] != "http.disconnect":
        pass
    caller.left.set()


class _SilenceTimer:
    """Tells when a stream has sent nothing for some seconds, by one timer for each interval and not for each chunk."""

    def __init__(self, seconds: float, on_too_long: Callable[[], None]) -> None:
        self.is_too_long = False
        self._seconds = seconds
        self._on_too_long = on_too_long
        self._loop = asyncio.get_running_loop()
        self._last_sent = self._loop.time()
        self._timer: asyncio.TimerHandle | None = None

    def __enter__(self) -> "_SilenceTimer":
        if self._seconds:
            self._check()
        return self

    def __exit__(self, *_: object) -> None:
        if self._timer:
            self._timer.cancel()

    def restart(self) -> None:
        self._last_sent = self._loop.time()
        self.is_too_long = False

    def _check(self) -> None:
        seconds_left = self._last_sent + self._seconds - self._loop.time()
        if seconds_left <= 0:
            self.is_too_long = True
            self._on_too_long()
            seconds_left = self._seconds
        self._timer = self._loop.call_later(max(seconds_left, 0.001), self._check)
