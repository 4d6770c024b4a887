"""The front end's view of the worker, which outlasts any one process: takes requests and hands out their outputs."""

import asyncio
import itertools
import time
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

import structlog
from msgspec.structs import replace

from engine.messages import Caller, Embed, Failure, Image, MapBlocks, Output, Ready, ResetCache, Stats, Step, Submit
from engine.models.encoder_spec import Role
from engine.sampling import Sampling
from engine.scheduling.pacing import RECENT_SECONDS
from server.disk_warning import warn_of_disk
from server.errors import ApiError
from server.worker.channel import WorkerChannel
from server.worker.dispatcher import Dispatcher
from server.worker.flights import Flight, Listener
from server.worker.process import WorkerProcess

log = structlog.get_logger()

SHUTTING_DOWN = "The server is shutting down."
BEING_RELOADED = "The model's files have changed, so it is being loaded afresh. Send the request again."
_FILES_CHANGED = "model_files_changed"
_WRITING_SECONDS = 5


def _settle(future: asyncio.Future[Any], outcome: object) -> None:
    """Gives a future its result or its error, unless whoever waited has left."""
    if future.done():
        return
    if isinstance(outcome, ApiError):
        future.set_exception(outcome)
    else:
        future.set_result(outcome)


class _Vectors(asyncio.Future[bytes]):
    """The listener of an embedding request: a future for its vectors."""

    def on_output(self, output: Output) -> None:
        raise TypeError("An embedding has no tokens.")

    def fail(self, error: ApiError) -> None:
        _settle(self, error)


class WorkerLink:
    """Takes a model's requests and hands out their outputs, across any number of worker processes."""

    def __init__(self, worker: WorkerProcess, ready: Ready) -> None:
        self.ready = ready  # the first worker's; later ones keep to its plan
        self.restarts = 0
        self.files_changed = False  # it has closed for that reason
        self.answers = 0  # grows whenever a request gets anything
        self.dropped_log_lines = 0  # by all workers
        self._earlier_drops = 0  # log lines that the workers before this one dropped
        self._first_worker = worker
        self._channel: WorkerChannel | None = None
        self._dispatcher = Dispatcher()
        self._ids = itertools.count()
        self._flights: dict[int, Flight] = {}
        self._witnesses: list[Flight] = []  # the flights that the worker had at its latest death
        self._latest_stats: Stats = ready.stats
        self._last_step = 0.0  # when it came
        self._earlier_stats: Stats | None = None  # of the workers before this one
        self._maps: list[asyncio.Future[bytes]] = []  # those who wait for the answer to MapBlocks
        self._resets: deque[list[asyncio.Future[int]]] = deque()  # those who wait for each ResetCache
        self._draining = False
        self._closed_because: str | None = None
        self._closed = asyncio.Event()

    async def connect(
        self, successor: WorkerProcess | None = None, ready: Ready | None = None, is_restart: bool = True
    ) -> WorkerChannel:
        """Connects to the first worker, or to one that takes up what the last one left.

        That counts as a restart, unless the last one was ended on purpose.
        """
        worker = successor or self._first_worker
        channel = WorkerChannel(worker.unframer, self._on_step, self._dispatcher.dispatch, self._on_lost)
        if ready:  # first, since a worker that has tidied its disk sends a step unasked
            if is_restart:
                self.restarts += 1
            self._earlier_drops = self.dropped_log_lines
            self._earlier_stats = self._worker_stats
            self._latest_stats = ready.stats
        await asyncio.get_running_loop().create_unix_connection(lambda: channel, sock=worker.socket)
        if not channel.lost.is_set():
            self._channel = channel
            self._dispatcher.attach(channel)
        return channel

    async def disconnect(self) -> None:
        """Lets go of the worker, and holds the requests that it had for the next one."""
        if channel := self._channel:
            channel.close()
            await channel.lost.wait()

    def count_on_from(self, earlier: "WorkerLink") -> None:
        """Carries on the counters of the link that the model had before it was loaded again."""
        if earlier is self:
            return
        self.restarts = earlier.restarts + 1 if earlier.files_changed else earlier.restarts
        self.dropped_log_lines = earlier.dropped_log_lines
        self._earlier_drops = earlier.dropped_log_lines
        self._earlier_stats = earlier._worker_stats

    @property
    def stats(self) -> Stats:
        """The worker's statistics, as the front end reports them.

        Counters run on from worker to worker. A request that is kept out of the worker counts as waiting.
        """
        stats = self._worker_stats
        if not self._flights and time.monotonic() - self._last_step > RECENT_SECONDS:  # an idle worker says nothing
            stats = replace(stats, prompt_tokens_per_second=0.0)
        outside = sum(flight.worker_id is None for flight in self._flights.values())
        without_slot = len(self._flights) - outside - stats.running  # the worker may not have reported the latest yet
        return replace(stats, waiting=max(stats.waiting, without_slot) + outside)

    @property
    def waiting(self) -> Counter[str]:
        """How many interactive requests of each tenant have no first token yet, or are out of the worker.

        The worker's own count would lag a burst.
        """
        unserved = (each for each in self._flights.values() if not each.begun or each.worker_id is None)
        return Counter(each.message.caller.tenant for each in unserved if not each.message.caller.background)

    @property
    def busy(self) -> bool:
        """Whether the worker has any request."""
        return bool(self._dispatcher.in_worker)

    @property
    def witnesses(self) -> int:
        """How many requests the worker had when it was lost, until `blame`."""
        return len(self._witnesses)

    @property
    def healthy(self) -> bool:
        """Whether there is a worker, and new requests are taken."""
        return self._channel is not None and not self._draining and not self._closed_because

    def check_open(self) -> None:
        """Refuses new work once the server is stopping. While the worker is being replaced, new work waits."""
        self._check_not_closed()
        if self._draining:
            raise ApiError(503, SHUTTING_DOWN)

    def submit(
        self,
        prompt: list[int],
        sampling: Sampling,
        caller: Caller,
        listener: Listener,
        adapter: int = -1,
        images: tuple[Image, ...] = (),
        is_paused: bool = False,
    ) -> int:
        """Starts to generate from a prompt, and returns the request's id. `forget` it when it has ended.

        One that `is_paused` stays out of the worker until `resume`.
        """
        request = next(self._ids)
        message = Submit(request, prompt, sampling, caller, arrival=request, adapter=adapter, images=images)
        self._add(Flight(message, listener, message.outputs), is_paused)
        return request

    async def embed(
        self,
        inputs: list[list[int]],
        unpooled: int,
        caller: Caller,
        role: Role = "embedding",
        seconds: list[int] | None = None,
    ) -> bytes:
        """Encodes the inputs, and returns a float32 row for each. Cancelling this stops the worker's part too."""
        request = next(self._ids)
        vectors = _Vectors()
        message = Embed(request, inputs, unpooled=unpooled, caller=caller, role=role, seconds=seconds)
        self._add(Flight(message, vectors))
        try:
            return await vectors
        finally:
            if vectors.cancelled():
                self.abort(request)
            self.forget(request)

    async def reset_cache(self) -> int:
        """Empties the prefix cache, and gives the number of blocks that this freed."""
        self.check_open()
        if not self._channel:
            return 0  # the next worker starts with none
        if self._channel.writable or not self._resets:
            self._channel.send(ResetCache())
            self._resets.append([])
        dropped = asyncio.Future[int]()
        self._resets[-1].append(dropped)
        return await dropped

    async def block_map(self) -> bytes:
        """Asks the worker for `BlockPool.states()` after its next step. Between two workers there are no blocks."""
        self._check_not_closed()
        if not self._channel:
            return b""
        if not self._maps:
            self._channel.send(MapBlocks())
        states = asyncio.Future[bytes]()
        self._maps.append(states)
        return await states

    async def blocks_written(self, hurry: Callable[[], bool] = lambda: False) -> None:
        """Gives the worker a few seconds to finish writing its prefixes to disk."""
        deadline = time.monotonic() + _WRITING_SECONDS
        while self._channel and self._latest_stats.disk_pending_blocks and time.monotonic() < deadline and not hurry():
            await asyncio.sleep(0.01)

    def abort(self, request: int, choice: int | None = None) -> None:
        """Stops one choice of a request, or with None all of them."""
        if flight := self._flights.get(request):
            self._dispatcher.abort(flight, choice)
            if choice is not None:
                flight.outputs.pop(choice, None)

    def forget(self, request: int) -> None:
        """Drops a request that has ended or been aborted. Its listener hears no more."""
        if flight := self._flights.pop(request, None):
            self._dispatcher.remove(flight)

    def pause(self, request: int) -> None:
        """Takes a request out of the worker, which frees its slot and its blocks, until `resume`."""
        self._dispatcher.withdraw(self._flights[request])

    def resume(self, request: int) -> None:
        self._dispatcher.offer(self._flights[request])

    def replay(self, request: int, output: Output) -> None:
        """Has a paused request go on after this output of another replica's worker, which then bears its id."""
        self._flights[request].record(output)

    def blame(self, ending: str, from_outside: bool) -> int:
        """Counts a death against the requests that the worker had, and gives the number that fail for it."""
        witnesses = self._witnesses
        self._witnesses = []
        guilty = [flight for flight in witnesses if flight.suspicion.witnessed_death(from_outside)]
        for flight in guilty:
            message = (
                f"The model's worker process failed {flight.suspicion.deaths} times while it had this request, so "
                f"the request is not tried again. The last time, with no other request, the worker {ending}."
            )
            flight.listener.fail(ApiError(500, message, code="worker_crashed"))
        return len(guilty)

    def fail_waiting(self, reason: str, code: str) -> int:
        """Fails the requests that wait for the next worker, and returns how many those were. Later ones wait again."""
        flights = list(self._flights.values())
        for flight in flights:
            flight.listener.fail(ApiError(503, reason, code=code))
        return len(flights)

    def drain(self) -> None:
        """Refuses new work. What has been accepted goes on."""
        self._draining = True

    def close(self, reason: str) -> None:
        """Fails every request in flight, and all later ones, with the reason."""
        self._closed_because = self._closed_because or reason
        self._closed.set()
        if self._channel:
            self._channel.close()
        for flight in list(self._flights.values()):
            error = self._refusal()
            if flight.suspicion.deaths and not self.files_changed:  # it may be why no worker lasts
                error.code = "worker_lost"
            flight.listener.fail(error)
        self._answer_questions(self._refusal(), self._refusal())

    def close_for_changed_files(self, reason: str) -> None:
        """Closes, since no worker can go on with the requests. A later call brings the reason up to date."""
        self.files_changed = True
        self._closed_because = reason
        self.close(reason)

    async def closes(self) -> ApiError:
        """Waits for `close`, and returns the error for work that has not been submitted yet."""
        await self._closed.wait()
        return self._refusal()

    @property
    def _worker_stats(self) -> Stats:
        if self._earlier_stats is None:
            return self._latest_stats
        return self._latest_stats.counting_on_from(self._earlier_stats)

    def _refusal(self) -> ApiError:
        return ApiError(503, self._closed_because or SHUTTING_DOWN, code=_FILES_CHANGED if self.files_changed else None)

    def _check_not_closed(self) -> None:
        if self._closed_because:
            raise self._refusal()

    def _add(self, flight: Flight, is_paused: bool = False) -> None:
        self._check_not_closed()
        self._flights[flight.message.request] = flight
        if not is_paused:
            self._dispatcher.offer(flight)

    def _on_step(self, step: Step) -> None:
        """Hands each part of a step to whoever waits for it."""
        in_worker = self._dispatcher.in_worker
        self._latest_stats = step.stats
        self._last_step = time.monotonic()
        self.dropped_log_lines = self._earlier_drops + step.dropped_log_lines
        self.answers += len(step.outputs) + len(step.embedded)
        if step.disk_failure:
            warn_of_disk(step.disk_failure)
        for output in step.outputs:
            if flight := in_worker.get(output.request):
                flight.record(output)
                try:
                    flight.listener.on_output(output)
                except Exception:  # escaping from here would close the socket under every other request
                    log.exception("output_failed", message="Could not turn a request's tokens into text.")
                    flight.listener.fail(ApiError(500, "The server could not turn the model's output into text."))
        for failure in step.failures:
            if flight := in_worker.get(failure.request):
                self._on_failure(flight, failure)
        for embedded in step.embedded:
            if (flight := in_worker.get(embedded.request)) and isinstance(flight.listener, _Vectors):
                _settle(flight.listener, embedded.vectors)
        for blocks in step.dropped_blocks:
            for dropped in self._resets.popleft():
                _settle(dropped, blocks)
        while step.block_map is not None and self._maps:
            _settle(self._maps.pop(), step.block_map)
        self._dispatcher.dispatch()  # the step may have cleared a suspect

    def _on_failure(self, flight: Flight, failure: Failure) -> None:
        """Ends a request that the worker has failed, or sends it again if another may be to blame."""
        if failure.among_others:
            flight.suspicion.witnessed_failed_step()
            self._dispatcher.retry(flight)
        else:
            flight.listener.fail(ApiError(400 if failure.callers_fault else 500, failure.message))

    def _on_lost(self) -> None:
        self._channel = None
        self._witnesses = self._dispatcher.detach()
        self._latest_stats = self._latest_stats.once_ended()
        self._answer_questions(dropped_blocks=0, block_map=b"")

    def _answer_questions(self, dropped_blocks: int | ApiError, block_map: bytes | ApiError) -> None:
        """Answers all who wait in `reset_cache` and `block_map`, since no worker will."""
        while self._resets:
            for dropped in self._resets.popleft():
                _settle(dropped, dropped_blocks)
        while self._maps:
            _settle(self._maps.pop(), block_map)
