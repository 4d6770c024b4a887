"""Responses that run without their client. One that a restart cuts off is run again from its start."""

import asyncio
import contextlib
import random
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from functools import partial
from typing import Any

import msgspec
from msgspec import Struct

from config.settings import Settings
from config.sizes import format_size
from server.background import in_thread, is_set_within, spawn
from server.errors import ApiError
from server.http.sse import frame
from server.inference.api_caller import ApiCaller
from server.inference.models import PendingReply
from server.inference.reply import EndOfStream, Reply, stopping_when_left
from server.inference.request import Usage
from server.inference.response_store import StoredResponse
from server.jobs.outages import Outages, RetriedRequest
from server.store.records import DiskError
from server.store.responses import Accepted, DiskStore, DiskStores

RespondInBackground = Callable[["BackgroundResponse", ApiCaller], PendingReply]

_NUMBERS_IN_A_RUN = 10**7  # so that a client that resumes across a restart misses none of the new events
_MOST_OPEN_BYTES = 256 << 20  # of one key's requests that have not ended, which memory holds
_LEAST_BYTES = 64 << 10  # that each counts for
_MOST_WAITING_SECONDS = 24 * 3600  # for a model that is unavailable
_MOST_LOST_WORKERS = 3  # in mid-stream, since it may be the request that ends them
_MOST_EVENTS_AT_ONCE = 256  # for a client that catches up
_SECONDS_BETWEEN_RUNS = 1


class _StatusEvent(Struct):
    """Tells that the response has been queued, cancelled or refused, which no run's writer does."""

    type: str
    response: dict[str, Any]
    sequence_number: int


class _ErrorEvent(Struct, tag="error"):
    code: str
    message: str
    param: None
    sequence_number: int


class BackgroundResponse:
    """One background response, from its acceptance until it has been stored."""

    def __init__(self, tenant: str, store: DiskStore, accepted: Accepted) -> None:
        self.id = accepted.id
        self.tenant = tenant
        self.store = store
        self.accepted = accepted
        self.response: dict[str, Any] = msgspec.json.decode(accepted.response)  # as it stands, without any output
        self.outcome: StoredResponse | None = None  # once it has ended
        self.cancelled = accepted.cancelled
        self.events: list[Struct] = []  # none, unless it was asked to stream
        self.interrupted = asyncio.Event()
        self.ended = asyncio.Event()  # it has been stored, or is left for the next start
        self._followers: set[Reply] = set()
        self._first_number = accepted.runs * _NUMBERS_IN_A_RUN
        self._lost_workers = 0

    @property
    def size(self) -> int:
        """The bytes that it counts for, against its key's limit."""
        return max(_LEAST_BYTES, len(self.accepted.request) + len(self.accepted.response))

    @property
    def next_number(self) -> int:
        """The sequence number of its next event."""
        return self._first_number + len(self.events)

    def add_events(self, events: Sequence[Struct]) -> None:
        if self.accepted.streams:
            self.events += events
            self._wake_followers()

    def runs_again_after(self, error: ApiError) -> bool:
        """Whether a run whose stream this error has broken off is begun anew, once the model is back."""
        if error.code == "worker_lost":
            self._lost_workers += 1
        return error.status == 503 and self._lost_workers < _MOST_LOST_WORKERS

    def mark_queued(self) -> None:
        self.response = self.response | {"status": "queued"}

    def end(self) -> None:
        """Tells all who wait for it that nothing more will come."""
        self.ended.set()
        self._wake_followers()

    @contextlib.asynccontextmanager
    async def follow(self, caller: ApiCaller, after: int = -1) -> AsyncIterator[Reply]:
        """Streams to a client the events that follow a sequence number, as they come."""
        follower = _Follower(self, max(0, after + 1 - self._first_number))
        self._followers.add(follower)
        try:
            with stopping_when_left(follower, caller):
                yield follower
        finally:
            self._followers.remove(follower)

    async def read(self, reply: Reply) -> None:
        """Reads one run's reply to its end, and keeps any events. The run's writer sets the `outcome`."""
        if reply.streams:
            async with contextlib.aclosing(reply.events()) as groups:
                async for events in groups:
                    self.add_events(events)
        else:
            async with contextlib.aclosing(reply.whole()) as pieces:
                async for _ in pieces:
                    pass

    def _wake_followers(self) -> None:
        for follower in self._followers:
            follower.wake()


class _Follower(Reply):
    """A client's stream of a background response, which goes on whether or not that is read."""

    def __init__(self, job: BackgroundResponse, first: int) -> None:
        """`first` is the place among the job's events at which it begins."""
        super().__init__(streams=True, usage=Usage(prompt_tokens=0))
        self._job = job
        self._first = first
        self._woken = asyncio.Event()
        self._is_stopped = False

    async def events(self) -> AsyncGenerator[Sequence[Struct], None]:
        """The last events wait until the response is stored, so that the client's next turn finds it."""
        job = self._job
        sent = self._first
        yield []
        while not self._is_stopped and (sent < len(job.events) or not job.ended.is_set()):
            is_being_stored = job.outcome is not None and not job.ended.is_set()
            events = [] if is_being_stored else job.events[sent : sent + _MOST_EVENTS_AT_ONCE]
            sent += len(events)
            if not events:
                self._woken.clear()
                await self._woken.wait()
            yield events

    def whole(self) -> AsyncGenerator[bytes, None]:
        raise TypeError("This reply only streams.")

    def stop(self, error: ApiError) -> None:
        self._is_stopped = True
        self.wake()

    def wake(self) -> None:
        self._woken.set()


class BackgroundResponses:
    """Accepts background responses, and runs each of them until it has been stored."""

    def __init__(self, respond: RespondInBackground, settings: Settings, stores: DiskStores) -> None:
        self._respond = respond
        self._stores = stores
        self._seeds = random.Random(settings.seed)
        self._jobs: dict[str, dict[str, BackgroundResponse]] = {tenant: {} for tenant in settings.owners}  # then by id
        self._outages = Outages()
        self._stopping = False
        for tenant, jobs in self._jobs.items():
            store = stores.of(tenant)
            for accepted in store.unended():
                jobs[accepted.id] = BackgroundResponse(tenant, store, accepted._replace(runs=accepted.runs + 1))

    def start(self) -> None:
        """Runs those that an earlier server left."""
        for job in self._all_jobs():
            self._begin(job)

    async def stop(self) -> None:
        """Interrupts those under way, which are run again after the next start."""
        self._stopping = True
        jobs = self._all_jobs()
        for job in jobs:
            job.interrupted.set()
        await asyncio.gather(*(is_set_within(job.ended, 1) for job in jobs))

    async def create(
        self, tenant: str, request: bytes, queued: dict[str, Any], history: bytes, is_open: bool, streams: bool
    ) -> BackgroundResponse:
        """Records a request with its queued response and the items that it starts from, and begins to run it."""
        accepted = Accepted(
            id=queued["id"],
            runs=0,
            is_open=is_open,
            streams=streams,
            cancelled=False,
            seed=self._seeds.getrandbits(63),
            request=request,
            response=msgspec.json.encode(queued),
        )
        job = BackgroundResponse(tenant, self._stores.of(tenant), accepted)
        jobs = self._jobs[tenant]
        if jobs and job.size + sum(each.size for each in jobs.values()) > _MOST_OPEN_BYTES:
            message = (
                f"This key has {len(jobs)} background responses that have not ended, and their requests are at the "
                f"limit of {format_size(_MOST_OPEN_BYTES)}. Try again shortly."
            )
            raise ApiError(429, message, code="queue_full")
        jobs[job.id] = job
        try:
            await job.store.accept(accepted, history)
        except BaseException:
            del jobs[job.id]
            raise
        self._begin(job)
        return job

    def running(self, tenant: str, response_id: str) -> BackgroundResponse | None:
        """The key's background response with this id, unless it has been stored."""
        return self._jobs[tenant].get(response_id)

    async def cancel(self, job: BackgroundResponse) -> None:
        """Stops it, unless it completes first. The disk hears first, so that no restart undoes a cancellation."""
        if self._stopping:
            raise ApiError(503, "The server is shutting down. Cancel the response after its next start.")
        await job.store.mark_cancelled(job.id)
        job.cancelled = True
        job.interrupted.set()
        await job.ended.wait()
        if self.running(job.tenant, job.id):
            raise ApiError(503, "The response has stopped, and is stored as cancelled at the server's next start.")

    def _all_jobs(self) -> list[BackgroundResponse]:
        return [job for jobs in self._jobs.values() for job in jobs.values()]

    def _begin(self, job: BackgroundResponse) -> None:
        spawn("background response", self._see_through(job), lambda _: None)

    async def _see_through(self, job: BackgroundResponse) -> None:
        """Runs a response and stores it with its events, or else leaves it for the next start."""
        try:
            if job.accepted.runs:
                with contextlib.suppress(DiskError):
                    await job.store.count_run(job.id)
            refusal = await self._run(job)
            if job.outcome is None and self._stopping and not job.cancelled:
                message = "The server is shutting down. The response is run again after its next start."
                job.add_events([_ErrorEvent("server_error", message, None, job.next_number)])
                return
            outcome = job.outcome or await _end_unfinished(job, refusal)
            has_end_marker = bool(job.events) and isinstance(job.events[-1], EndOfStream)
            last_events = job.events[-2:] if has_end_marker else job.events[-1:]
            events = await in_thread(_as_stored, job.events) if job.events else b""
            await job.store.end(job.id, outcome, events, _as_stored(last_events))
            del self._jobs[job.tenant][job.id]
        finally:
            job.end()

    async def _run(self, job: BackgroundResponse) -> ApiError | None:
        """Runs the request until it has an outcome, is interrupted, or is refused. It returns any refusal."""

        def on_wait(reason: str | None) -> None:
            if reason:
                job.mark_queued()

        request = RetriedRequest(
            respond=partial(self._respond, job),
            request_id=job.id,
            tenant=job.tenant,
            kind="background response",
            path="/v1/responses",
            interrupted=job.interrupted,
            outage=self._outages.of(job.tenant, job.response["model"]),
            on_wait=on_wait,
            deadline=time.time() + _MOST_WAITING_SECONDS,
        )
        while True:
            job.mark_queued()
            job.add_events([_StatusEvent("response.created", job.response, job.next_number)])
            if job.cancelled or self._stopping:
                return None
            try:
                await request.run(job.read)
            except ApiError as refusal:
                return refusal
            # Without an outcome it has lost its model in mid-stream, and so it begins anew.
            if job.outcome or await is_set_within(job.interrupted, _SECONDS_BETWEEN_RUNS):
                return None


def stored_events(events: bytes, after: int) -> bytes:
    """Those of a stored stream that follow a sequence number. They are numbered on from the first."""
    first_data = events.partition(b"data: ")[2].partition(b"\n")[0]
    first_number = int(msgspec.json.decode(first_data)["sequence_number"])
    return b"\n\n".join(events.split(b"\n\n")[max(0, after + 1 - first_number) :])


def _as_stored(events: Sequence[Struct]) -> bytes:
    """Events as the records keep them: as server-sent events, ready to be sent again."""
    return b"".join(map(frame, events))


async def _end_unfinished(job: BackgroundResponse, refusal: ApiError | None) -> StoredResponse:
    """Ends a response that was cancelled or refused. It has no output, and keeps its input."""
    history = await job.store.accepted_history(job.id)
    if job.cancelled or refusal is None:
        event_type = "response.incomplete"
        response = job.response | {"status": "cancelled"}
    else:
        event_type = "response.failed"
        error = {"code": "invalid_prompt" if refusal.status == 400 else "server_error", "message": refusal.message}
        response = job.response | {"status": "failed", "error": error}
    job.outcome = StoredResponse(msgspec.json.encode(response), history or b"[]")
    job.add_events([_StatusEvent(event_type, response, job.next_number)])
    if job.accepted.is_open:
        job.add_events([EndOfStream()])
    return job.outcome
