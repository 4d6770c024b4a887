"""Sends a generation to its client, streamed or whole, and stops it when the client leaves."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any, Protocol

import msgspec
import structlog
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from server.background import client_leaves, spawn
from server.errors import ApiError
from server.http.request_log import log_fields
from server.http.scope import service_of
from server.inference.generation import Generation
from server.text.delta import Delta

log = structlog.get_logger()

encode_json = msgspec.json.Encoder().encode

_BUFFERED_BYTES, _CHUNK_BYTES = 4 << 20, 64 << 10
_JSON_HEADER = (b"content-type", b"application/json")
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would otherwise gather the chunks
]


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return encode_json(content)


class Writer(Protocol):
    """A protocol's wording of one generation. All but `whole` give server-sent events."""

    def whole(self, choices: list[Delta]) -> AsyncIterator[bytes]:
        """The JSON of the reply, in pieces."""

    async def events(self, delta: Delta) -> bytes: ...

    async def ending(self) -> bytes: ...

    async def failure(self, error: ApiError) -> bytes: ...


class Reply(Response):
    def __init__(self, generation: Generation, writer: Writer, stream: bool) -> None:
        super().__init__()
        self._generation = generation
        self._writer = writer
        self._stream = stream
        self._keep_alive = self._last_sent = 0.0
        self._comment_due = False
        self._departure: ApiError | None = None
        self._timer: asyncio.TimerHandle | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._keep_alive = service_of(Request(scope)).settings.sse_keep_alive
        watcher = spawn("client watch", self._watch(receive), lambda why: self._generation.fail(ApiError(500, why)))
        try:
            self._generation.start()
            if self._stream:
                await self._send_stream(send, log_fields(scope))
            else:
                await self._send_whole(send)
        finally:
            watcher.cancel()
            if self._timer:
                self._timer.cancel()
            self._generation.fail(ApiError(500, "The reply was abandoned."))
            usage = self._generation.usage
            log_fields(scope).update(
                prompt_tokens=usage.prompt_tokens,
                cached_tokens=usage.cached_tokens,
                completion_tokens=usage.completion_tokens,
            )

    async def _watch(self, receive: Receive) -> None:
        self._departure = await client_leaves(receive)
        self._generation.fail(self._departure)

    async def _send_whole(self, send: Send) -> None:
        """Logprobs can make it gigabytes long. It then goes in chunks, each made when the client has taken the last."""
        start: Message | None = {"type": "http.response.start", "status": 200, "headers": [_JSON_HEADER]}
        body = bytearray()
        async for piece in self._writer.whole(await self._generation.fold()):
            body += piece
            if len(body) > _BUFFERED_BYTES:
                if self._departure:
                    break
                if start:
                    await send(start)
                await send({"type": "http.response.body", "body": bytes(body), "more_body": True})
                start, body = None, bytearray()
        if start:
            await send({**start, "headers": [(b"content-length", b"%d" % len(body)), _JSON_HEADER]})
        await send({"type": "http.response.body", "body": bytes(body)})

    async def _send_stream(self, send: Send, logged: dict[str, Any]) -> None:
        generation, writer, now = self._generation, self._writer, asyncio.get_running_loop().time

        async def flush(body: bytes) -> None:
            self._last_sent, self._comment_due = now(), False
            await send({"type": "http.response.body", "body": body, "more_body": True})

        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        if self._keep_alive:
            self._last_sent = now()
            self._check_silence()
        try:
            while not generation.finished:
                body = b""
                for delta in await generation.read():
                    body += await writer.events(delta)
                    if len(body) > _CHUNK_BYTES:  # as where each of many choices echoes its prompt
                        if self._departure:
                            raise self._departure
                        await flush(body)
                        body = b""
                if body or self._comment_due:
                    await flush(body or b": keep-alive\n\n")
            last = await writer.ending()
        except ApiError as error:
            logged["status"] = error.status  # the header said 200, but the log tells how it ended
            last = await writer.failure(error)
        except Exception:
            logged["status"] = 500
            log.exception("stream_failed", message="A stream ended on an internal error.", **logged)
            last = await writer.failure(ApiError(500, "The server met an internal error."))
        await send({"type": "http.response.body", "body": last})

    def _check_silence(self) -> None:
        """One timer for each interval, rather than a timeout around each chunk."""
        loop = asyncio.get_running_loop()
        left = self._last_sent + self._keep_alive - loop.time()
        if left <= 0:
            self._comment_due, left = True, self._keep_alive
            self._generation.wake()
        self._timer = loop.call_later(max(left, 0.001), self._check_silence)
