"""The event loop's end of the socket to the worker: submits prompts and hands each output to its listener."""

import asyncio
import itertools
from typing import Protocol, cast

import structlog

from engine.messages import Abort, Output, Ready, Sampling, Step, Submit
from engine.wire import frame
from server.errors import ApiError
from server.worker_process import WorkerProcess

log = structlog.get_logger()


class Listener(Protocol):
    def on_output(self, output: Output) -> None: ...

    def fail(self, error: ApiError) -> None: ...


class WorkerLink(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(self, worker: WorkerProcess, ready: Ready) -> None:
        self.ready = ready
        self.stats = ready.stats
        self._worker = worker
        self._ids = itertools.count()
        self._listeners: dict[int, Listener] = {}
        self._unanswered: set[int] = set()
        self._closed_because: str | None = None

    async def connect(self) -> None:
        await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=self._worker.socket)

    @property
    def waiting(self) -> int:
        """Prompts without a first token yet. The worker's own count would lag behind a burst."""
        return len(self._unanswered)

    def check_open(self) -> None:
        if self._closed_because:
            raise ApiError(503, self._closed_because)

    def submit(self, prompt: list[int], sampling: Sampling, listener: Listener) -> int:
        self.check_open()
        request = next(self._ids)
        self._transport.write(frame(Submit(request, prompt, sampling)))
        self._listeners[request] = listener
        self._unanswered.add(request)
        return request

    def abort(self, request: int, choice: int | None = None) -> None:
        if request in self._listeners and not self._transport.is_closing():
            self._transport.write(frame(Abort(request, choice)))

    def forget(self, request: int) -> None:
        self._listeners.pop(request, None)
        self._unanswered.discard(request)

    def close(self, reason: str) -> None:
        """Fails every request in flight, and all later ones, with the reason."""
        self._closed_because = reason
        self._transport.abort()
        for listener in set(self._listeners.values()):
            listener.fail(ApiError(503, reason))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        for step in self._worker.unframer.feed(data):
            assert isinstance(step, Step)
            self.stats = step.stats
            for output in step.outputs:
                if listener := self._listeners.get(output.request):
                    self._unanswered.discard(output.request)
                    try:
                        listener.on_output(output)
                    except Exception:  # escaping from here would close the socket under every other request
                        log.exception("output_failed", message="Could not turn a request's tokens into text.")
                        listener.fail(ApiError(500, "The server could not turn the model's output into text."))
            for failure in step.failures:
                if listener := self._listeners.get(failure.request):
                    listener.fail(ApiError(500, failure.message))

    def connection_lost(self, exc: Exception | None) -> None:
        if not self._closed_because:
            failed = len(set(self._listeners.values()))
            self.close("The model's worker process has died. The server must be restarted.")
            asyncio.get_running_loop().run_in_executor(None, self._log_death, failed)

    def _log_death(self, failed: int) -> None:
        message = f"The worker process {self._worker.describe_end()}. Requests get 503 until the server is restarted."
        log.error("worker_died", message=message, failed_requests=failed)
