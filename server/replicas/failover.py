"""Carries a request to the replica that Ray Serve chooses, and on to another whenever that one is lost.

A request may itself be what kills replicas, and all that were lost with it move on with it. So after a second loss they
go on trial: one at a time, each until it has come further. A loss on trial ends the request.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator

import structlog
from msgspec import Struct
from ray.exceptions import RayError
from ray.serve.exceptions import BackPressureError, RayServeException

from server.errors import ApiError
from server.inference.api_caller import ApiCaller
from server.replicas.affinity import Affinity
from server.replicas.exchange import Handle, Piece, RelayedRequest

log = structlog.get_logger()

_LOSSES_BEFORE_TRIAL = 2
_MOST_LOSSES = 5  # a request that gets a little further each time passes every trial
_ATTEMPTS = 3  # to have one replica take it, since the router may not have heard of a death yet
RETRY_SECONDS = 0.5


class _ReplicaLostError(Exception):
    """The replica that had taken a request has died, or has given up."""


class Failover:
    """Sends an endpoint's requests to the replicas, and keeps what another replica would need to carry each on."""

    def __init__(self, replicas: Handle, patience: float) -> None:
        """`replicas` is a handle that streams. A request waits up to `patience` seconds for one to take it."""
        self._replicas = replicas
        self._patience = patience
        self._trial = asyncio.Lock()
        self._last_trial = 0.0  # when the latest ended that had found a replica

    async def pieces(
        self, request: RelayedRequest, affinity: Affinity | None, caller: ApiCaller
    ) -> AsyncGenerator[Piece, None]:
        """Yields the pieces of one reply, whichever replicas make them. Closing this early cancels the request.

        It raises an ApiError if no replica takes the request in time, or too many are lost with it.
        """
        progress = request.progress
        while True:
            is_on_trial = progress.lost_replicas >= _LOSSES_BEFORE_TRIAL
            try:
                async with contextlib.AsyncExitStack() as stack:
                    if is_on_trial:
                        pieces, piece = await self._try_alone(stack, request, affinity, caller)
                        is_on_trial = False
                    else:
                        pieces = await self._send(stack, request, affinity, caller, _now())
                        piece = await anext(pieces)
                    while True:
                        progress.add(piece)
                        if piece.streams or piece.json or piece.is_last:
                            yield piece
                        if piece.is_last:
                            return
                        piece = await anext(pieces)
            except _ReplicaLostError:
                _count_loss(request, caller, is_on_trial)

    async def _try_alone(
        self, stack: contextlib.AsyncExitStack, request: RelayedRequest, affinity: Affinity | None, caller: ApiCaller
    ) -> tuple[AsyncGenerator[Piece, None], Piece]:
        """Sends the request when no other is on trial, and returns with the first piece that shows it to advance.

        Nothing is passed on meanwhile, so a client that does not read cannot hold the others up.
        """
        lost_at = _now()
        async with self._trial:
            # Waiting for others' trials does not count against its patience, but their waiting for a replica does.
            pieces = await self._send(stack, request, affinity, caller, max(lost_at, self._last_trial))
            try:
                replayed: list[Struct] = []  # events from tokens that it had before
                while not ((piece := await anext(pieces)).page or piece.json or piece.is_last):
                    replayed += piece.events
                piece.events[:0] = replayed
                return pieces, piece
            finally:
                self._last_trial = _now()

    async def _send(
        self,
        stack: contextlib.AsyncExitStack,
        request: RelayedRequest,
        affinity: Affinity | None,
        caller: ApiCaller,
        waiting_since: float,
    ) -> AsyncGenerator[Piece, None]:
        """Waits until a replica has taken the request, and returns its later pieces. Closing `stack` cancels it."""
        failures = 0
        try:
            async with asyncio.timeout_at(waiting_since + self._patience):
                while failures < _ATTEMPTS:
                    pieces = await stack.enter_async_context(contextlib.aclosing(self._call(request, affinity)))
                    try:
                        first = await anext(pieces)
                    except _ReplicaLostError:
                        failures += 1
                        continue
                    except BackPressureError:
                        if not request.progress.lost_replicas:
                            raise _queue_full() from None
                    else:
                        if not first.gives_up:
                            caller.log["replica"] = first.replica
                            return pieces
                        affinity = None  # which would lead to the same one
                    await asyncio.sleep(RETRY_SECONDS)
        except TimeoutError:
            message = f"No replica took the request within {self._patience:g} seconds (stall-timeout)."
            if request.progress.lost_replicas:
                message = f"The replica that had this request was lost. {message}"
            raise ApiError(503, message, code="no_replica") from None
        message = f"{_ATTEMPTS} times, the replica that this request was sent to was lost before it had taken it."
        raise ApiError(503, message, code="replica_lost")

    async def _call(self, request: RelayedRequest, affinity: Affinity | None) -> AsyncGenerator[Piece, None]:
        """Yields the pieces of one replica up to its last, or raises _ReplicaLostError."""
        # The router reads positional arguments. With none, it takes the less busy of two replicas.
        routing = [affinity] if affinity else []
        call = None
        has_ended = False
        try:
            call = self._replicas.answer.remote(*routing, request=request)
            async for piece in call:
                has_ended = piece.is_last or piece.gives_up
                yield piece
        except BackPressureError:
            raise
        except (RayError, RayServeException):
            pass
        finally:
            if call is not None and not has_ended:
                call.cancel()
        raise _ReplicaLostError


def _count_loss(request: RelayedRequest, caller: ApiCaller, was_on_trial: bool) -> None:
    """Notes that the request's replica was lost, and raises an ApiError if it is not to go to another."""
    request.progress.lost_replicas += 1
    losses = request.progress.lost_replicas
    caller.log["lost_replicas"] = losses
    if was_on_trial or losses >= _MOST_LOSSES:
        message = (
            f"{losses} replicas were lost while they had this request. It may be the cause, so it is not tried again."
        )
        raise ApiError(500, message, code="replica_crashed") from None
    message = f"Replica {caller.log['replica']} was lost, and its request goes on at another."
    log.warning("request_moved", message=message, **caller.log)


def _queue_full() -> ApiError:
    message = "Too many requests are waiting for a replica (max-waiting-requests). Try again shortly."
    return ApiError(429, message, code="queue_full")


def _now() -> float:
    return asyncio.get_running_loop().time()
