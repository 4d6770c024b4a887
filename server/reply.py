"""Sends a generation to its client, streamed or whole, and stops it when the client leaves."""

import asyncio
from typing import Any, Protocol

import msgspec
import structlog
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from server.errors import ApiError
from server.generation import Generation
from server.request import Delta
from server.request_log import log_fields

log = structlog.get_logger()

encode_json = msgspec.json.Encoder().encode

_STREAM_HEADERS = [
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

    def whole(self, choices: list[Delta]) -> Any: ...

    def events(self, delta: Delta) -> bytes: ...

    def ending(self) -> bytes: ...

    def failure(self, error: ApiError) -> bytes: ...


class Reply(Response):
    def __init__(self, generation: Generation, writer: Writer, stream: bool, keep_alive: float) -> None:
        super().__init__()
        self._generation = generation
        self._writer = writer
        self._stream = stream
        self._keep_alive = keep_alive
        self._last_sent = 0.0
        self._comment_due = False
        self._echoed: set[int] = set()  # choices
        self._timer: asyncio.TimerHandle | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch(receive))
        try:
            self._generation.start()
            if self._stream:
                await self._send_stream(send, log_fields(scope))
            else:
                response = await self._fold()
                await response(scope, receive, send)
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
        while (await receive())["type"] != "http.disconnect":
            pass
        self._generation.fail(ApiError(499, "The client closed the connection."))

    async def _fold(self) -> Response:
        choices = await self._generation.fold()
        if self._generation.request.logprobs is None:
            return JsonResponse(self._writer.whole(choices))
        return JsonResponse(await asyncio.to_thread(self._writer.whole, choices))  # may be a million entries

    async def _send_stream(self, send: Send, logged: dict[str, Any]) -> None:
        generation, writer, now = self._generation, self._writer, asyncio.get_running_loop().time
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        if self._keep_alive:
            self._last_sent = now()
            self._check_silence()
        try:
            while not generation.finished:
                body = await self._word(await generation.read())
                if body or self._comment_due:
                    self._last_sent, self._comment_due = now(), False
                    await send({"type": "http.response.body", "body": body or b": keep-alive\n\n", "more_body": True})
            last = writer.ending()
        except ApiError as error:
            logged["status"] = error.status  # the header said 200, but the log tells how it ended
            last = writer.failure(error)
        except Exception:
            logged["status"] = 500
            log.exception("stream_failed", message="A stream ended on an internal error.", **logged)
            last = writer.failure(ApiError(500, "The server met an internal error."))
        await send({"type": "http.response.body", "body": last})

    async def _word(self, deltas: list[Delta]) -> bytes:
        def events() -> bytes:
            return b"".join([self._writer.events(delta) for delta in deltas])

        # A choice's first delta brings the echo of its whole prompt, perhaps with logprobs.
        if self._generation.request.echo and (fresh := {delta.index for delta in deltas} - self._echoed):
            self._echoed |= fresh
            return await asyncio.to_thread(events)
        return events()

    def _check_silence(self) -> None:
        """One timer for each interval, rather than a timeout around each chunk."""
        loop = asyncio.get_running_loop()
        left = self._last_sent + self._keep_alive - loop.time()
        if left <= 0:
            self._comment_due, left = True, self._keep_alive
            self._generation.wake()
        self._timer = loop.call_later(max(left, 0.001), self._check_silence)
