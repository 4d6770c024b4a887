"""The event loop's end of the socket to the worker: submits prompts and hands each output to its listener."""

import asyncio
import itertools
from collections import Counter, deque
from collections.abc import Callable
from typing import Any, Protocol, cast

import structlog

from engine.messages import (
    Abort,
    Caller,
    Embed,
    MapBlocks,
    Output,
    Ready,
    ResetCache,
    Sampling,
    Step,
    Submit,
    Vocabulary,
)
from engine.wire import frame
from server.errors import ApiError
from server.worker_process import WorkerProcess

log = structlog.get_logger()


class Listener(Protocol):
    def on_output(self, output: Output) -> None: ...

    def fail(self, error: ApiError) -> None: ...


def _settle(future: asyncio.Future[Any] | None, outcome: object) -> None:
    """Does nothing if whoever waited has left."""
    if future is None or future.done():
        return
    if isinstance(outcome, ApiError):
        future.set_exception(outcome)
    else:
        future.set_result(outcome)


class WorkerLink(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(self, worker: WorkerProcess, ready: Ready, vocabulary: Callable[[], Vocabulary] | None = None) -> None:
        self.ready = ready
        self.stats = ready.stats
        self._worker = worker
        self._unsent_vocabulary = vocabulary
        self._ids = itertools.count()
        self._listeners: dict[int, Listener] = {}
        self.restarts = 0
        self._unanswered: dict[int, str] = {}  # the tenant of each
        self._maps: list[asyncio.Future[bytes]] = []
        self._embeddings: dict[int, asyncio.Future[bytes]] = {}
        self._resets: deque[asyncio.Future[int]] = deque()
        self._closed_because: str | None = None

    async def connect(self) -> None:
        await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=self._worker.socket)

    @property
    def waiting(self) -> Counter[str]:
        """Each tenant's prompts without a first token yet, and embeddings. The worker's count would lag a burst."""
        return Counter(self._unanswered.values())

    @property
    def healthy(self) -> bool:
        return not self._closed_because

    def check_open(self) -> None:
        if self._closed_because:
            raise ApiError(503, self._closed_because)

    def submit(self, prompt: list[int], sampling: Sampling, caller: Caller, listener: Listener) -> int:
        self.check_open()
        request = next(self._ids)
        if sampling.grammar is not None and self._unsent_vocabulary:
            self._transport.write(frame(self._unsent_vocabulary()))
            self._unsent_vocabulary = None
        self._transport.write(frame(Submit(request, prompt, sampling, caller)))
        self._listeners[request] = listener
        self._unanswered[request] = caller.tenant
        return request

    async def embed(self, inputs: list[list[int]], unpooled: int, caller: Caller) -> bytes:
        """A float32 row for each input. Cancelling this stops the worker's part too."""
        self.check_open()
        request = next(self._ids)
        self._transport.write(frame(Embed(request, inputs, unpooled, caller)))
        self._unanswered[request] = caller.tenant
        vectors = self._embeddings[request] = asyncio.Future[bytes]()
        try:
            return await vectors
        finally:
            del self._embeddings[request], self._unanswered[request]
            if vectors.cancelled() and not self._transport.is_closing():
                self._transport.write(frame(Abort(request)))

    async def reset_cache(self) -> int:
        """Empties the prefix cache, and gives the number of blocks that this freed."""
        self.check_open()
        self._transport.write(frame(ResetCache()))
        self._resets.append(dropped := asyncio.Future[int]())
        return await dropped

    async def block_map(self) -> bytes:
        """`BlockPool.states()` after the next step."""
        self.check_open()
        self._transport.write(frame(MapBlocks()))
        self._maps.append(states := asyncio.Future[bytes]())
        return await states

    def abort(self, request: int, choice: int | None = None) -> None:
        if request in self._listeners and not self._transport.is_closing():
            self._transport.write(frame(Abort(request, choice)))

    def forget(self, request: int) -> None:
        self._listeners.pop(request, None)
        self._unanswered.pop(request, None)

    def close(self, reason: str) -> None:
        """Fails every request in flight, and all later ones, with the reason."""
        self._closed_because = reason
        self._transport.abort()
        for listener in set(self._listeners.values()):
            listener.fail(ApiError(503, reason))
        futures: list[asyncio.Future[Any]] = [*self._embeddings.values(), *self._resets, *self._maps]
        for future in futures:
            _settle(future, ApiError(503, reason))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        for step in self._worker.unframer.feed(data):
            assert isinstance(step, Step)
            self.stats = step.stats
            for output in step.outputs:
                if listener := self._listeners.get(output.request):
                    self._unanswered.pop(output.request, None)
                    try:
                        listener.on_output(output)
                    except Exception:  # escaping from here would close the socket under every other request
                        log.exception("output_failed", message="Could not turn a request's tokens into text.")
                        listener.fail(ApiError(500, "The server could not turn the model's output into text."))
            for failure in step.failures:
                if listener := self._listeners.get(failure.request):
                    listener.fail(ApiError(400 if failure.callers_fault else 500, failure.message))
                _settle(self._embeddings.get(failure.request), ApiError(500, failure.message))
            for embedded in step.embedded:
                _settle(self._embeddings.get(embedded.request), embedded.vectors)
            for blocks in step.dropped_blocks:
                _settle(self._resets.popleft(), blocks)
            while step.block_map is not None and self._maps:
                _settle(self._maps.pop(), step.block_map)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self._closed_because:
            failed = len(set(self._listeners.values())) + len(self._embeddings)
            self.close("The model's worker process has died. The server must be restarted.")
            asyncio.get_running_loop().run_in_executor(None, self._log_death, failed)

    def _log_death(self, failed: int) -> None:
        message = f"The worker process {self._worker.describe_end()}. Requests get 503 until the server is restarted."
        log.error("worker_died", message=message, failed_requests=failed)
