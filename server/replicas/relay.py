"""Carries one request to the replica that Ray Serve chooses, and its reply back."""

import asyncio
from types import SimpleNamespace
from typing import Any

from msgspec import to_builtins
from ray.exceptions import RayError
from ray.serve.exceptions import BackPressureError, RayServeException
from starlette.types import Receive, Scope, Send

from server.background import client_leaves, spawn
from server.errors import ApiError
from server.http.error_reply import error_reply, messages_error, openai_error
from server.http.reply import encode_json
from server.http.request_log import log_fields
from server.replicas.affinity import Affinity
from server.replicas.exchange import Call, Handle, Piece

_ATTEMPTS = 3  # the router may not have heard of a death yet


def note_route(scope: Scope, route: str | None) -> None:
    """Where the request log looks for it."""
    if route:
        scope["route"] = SimpleNamespace(path=route)


class Relay:
    def __init__(self, replicas: Handle, scope: Scope, send: Send, patience: float) -> None:
        self._replicas, self._scope, self._send, self._patience = replicas, scope, send, patience
        self._stopped: asyncio.Future[ApiError] = asyncio.Future()
        self._taken = self._started = self._ended = False
        self._events: int | None = None  # of a stream, so far

    def stop(self, reason: ApiError) -> None:
        if not self._stopped.done():
            self._stopped.set_result(reason)

    async def run(self, call: Call, affinity: Affinity | None, receive: Receive) -> None:
        watcher = spawn("client watch", self._watch(receive), lambda why: self.stop(ApiError(500, why)))
        carrier = asyncio.create_task(self._carry(call, affinity))
        try:
            awaited: list[asyncio.Future[Any]] = [carrier, self._stopped]
            await asyncio.wait(awaited, return_when=asyncio.FIRST_COMPLETED)
            error = carrier.result() if carrier.done() else self._stopped.result()
        finally:
            watcher.cancel()
            carrier.cancel()
        if error is None or self._ended:
            return
        if not self._started:
            await error_reply(self._scope, error)(self._scope, receive, self._send)
            return
        log_fields(self._scope)["status"] = error.status  # the header said 200, but the log tells how it ended
        if self._events is not None:  # otherwise the server closes the connection, short of the declared length
            await self._send({"type": "http.response.body", "body": self._last_event(error)})

    async def _watch(self, receive: Receive) -> None:
        self.stop(await client_leaves(receive))

    async def _carry(self, call: Call, affinity: Affinity | None) -> ApiError | None:
        for _ in range(_ATTEMPTS):
            try:
                await self._attempt(call, affinity)
                return None
            except TimeoutError:
                message = f"No replica took the request within {self._patience:g} seconds (stall-timeout)."
                return ApiError(503, message, code="no_replica")
            except BackPressureError:
                message = "Too many requests are waiting for a replica (max-waiting-requests). Try again shortly."
                return ApiError(429, message, code="queue_full")
            except (RayError, RayServeException):
                if self._taken:
                    break
        return ApiError(503, "The replica that had this request was lost. Send it again.", code="replica_lost")

    async def _attempt(self, call: Call, affinity: Affinity | None) -> None:
        # The router reads positional arguments. With none, it takes the less busy of two replicas.
        pieces = self._replicas.stream.remote(*filter(None, [affinity]), call=call)
        try:
            async with asyncio.timeout(self._patience):
                log_fields(self._scope)["replica"] = (await anext(pieces)).replica
            self._taken = True
            async for piece in pieces:
                await self._pass_on(piece)
        finally:
            if not self._ended:
                pieces.cancel()

    async def _pass_on(self, piece: Piece) -> None:
        if piece.status:
            self._started = True
            note_route(self._scope, piece.route)
            if dict(piece.headers).get(b"content-type", b"").startswith(b"text/event-stream"):
                self._events = 0
            headers = [*piece.headers, (b"x-octavo-replica", piece.replica.encode())]
            await self._send({"type": "http.response.start", "status": piece.status, "headers": headers})
        if piece.logged is not None:
            self._ended = True
            log_fields(self._scope).update(piece.logged)
        if self._events is not None:
            self._events += piece.body.count(b"\ndata: ")
        if piece.body or self._ended:
            await self._send({"type": "http.response.body", "body": piece.body, "more_body": not self._ended})

    def _last_event(self, error: ApiError) -> bytes:
        """A piece holds only whole events, so this one can always follow."""
        path, body = self._scope["path"], to_builtins(openai_error(error))
        if path.startswith("/v1/messages"):
            body = messages_error(error)
        elif path.startswith("/v1/responses"):  # flat as specified, and nested as the SDKs need in order to raise
            body |= body["error"] | {"type": "error", "sequence_number": self._events}
        else:
            return b"data: %b\n\ndata: [DONE]\n\n" % encode_json(body)
        return b"event: error\ndata: %b\n\n" % encode_json(body)
