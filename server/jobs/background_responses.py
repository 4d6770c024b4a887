"""Responses that run without their client. One that a restart cuts off is run again from its start."""

import asyncio
import contextlib
import random
import time
from collections.abc import AsyncIterator
from typing import Any

import msgspec
from starlette.types import ASGIApp

from config.settings import Settings
from config.sizes import format_size
from server.background import is_set_within, spawn
from server.errors import ApiError
from server.http.scope import OwnCall
from server.inference.response_store import StoredResponse
from server.jobs.outages import Outages
from server.jobs.own_call import Answer, Call
from server.store.records import DiskError
from server.store.responses import Accepted, DiskStore, DiskStores

RUNNING_JOB = "octavo.job"  # in the scope of the call that runs one
_NUMBERS_IN_A_RUN = 10**7  # so that a client that resumes across a restart misses none of the new events
_MOST_OPEN_BYTES = 256 << 20  # of one key's requests that have not ended, which memory holds
_LEAST_BYTES = 64 << 10  # that each counts for
_MOST_WAITING_SECONDS = 24 * 3600  # for a model that is unavailable
_MOST_LOST_WORKERS = 3  # in mid-stream, since it may be the request that ends them
_SECONDS_BETWEEN_RUNS = 1
_END_OF_STREAM = b"data: [DONE]\n\n"  # in Open Responses


class Job:
    """One background response, from its acceptance until it has been stored."""

    def __init__(self, tenant: str, store: DiskStore, accepted: Accepted) -> None:
        self.id, self.tenant, self.store, self.accepted = accepted.id, tenant, store, accepted
        self.response: dict[str, Any] = msgspec.json.decode(accepted.response)  # as it stands, without any output
        self.outcome: StoredResponse | None = None  # once it has ended
        self.cancelled = accepted.cancelled
        self.events: list[bytes] = []
        self.interrupted = asyncio.Event()
        self.ended = asyncio.Event()  # it has been stored, or is left for the next start
        self._grown = asyncio.Event()  # a new one each time
        self._first_number = accepted.runs * _NUMBERS_IN_A_RUN
        self._lost_workers = 0

    @property
    def size(self) -> int:
        return max(_LEAST_BYTES, len(self.accepted.request) + len(self.accepted.response))

    @property
    def next_number(self) -> int:
        return self._first_number + len(self.events)

    def add_events(self, body: bytes) -> None:
        self.events += [event + b"\n\n" for event in body.split(b"\n\n") if event.startswith((b"event:", b"data:"))]
        self._grown.set()
        self._grown = asyncio.Event()

    def add_event(self, kind: str, **fields: Any) -> None:
        if self.accepted.streams:
            data = msgspec.json.encode({"type": kind, **fields, "sequence_number": self.next_number})
            self.add_events(b"event: %b\ndata: %b" % (kind.encode(), data))

    def runs_again_after(self, error: ApiError) -> bool:
        """Whether a run whose stream this error has broken off is begun anew, once the model is back."""
        if error.code == "worker_lost":
            self._lost_workers += 1
        return error.status == 503 and self._lost_workers < _MOST_LOST_WORKERS

    def mark_queued(self) -> None:
        self.response = self.response | {"status": "queued"}

    def end(self) -> None:
        self.ended.set()
        self._grown.set()

    async def follow(self, after: int, keep_alive: float) -> AsyncIterator[bytes]:
        """The events after that sequence number. The last waits until it is stored, so that the next turn finds it."""
        sent = max(0, after + 1 - self._first_number)
        while sent < len(self.events) or not self.ended.is_set():
            is_being_stored = self.outcome is not None and not self.ended.is_set()
            if not is_being_stored and (events := self.events[sent:]):
                sent += len(events)
                yield b"".join(events)
            elif not await is_set_within(self._grown, keep_alive or None) and not self.ended.is_set():
                yield b": keep-alive\n\n"


class BackgroundResponses:
    def __init__(self, app: ASGIApp, settings: Settings, stores: DiskStores) -> None:
        self._app, self._stores = app, stores
        self._seeds = random.Random(settings.seed)
        self._jobs: dict[str, dict[str, Job]] = {tenant: {} for tenant in settings.owners}  # and then by id
        self._outages = Outages()
        self._stopping = False
        for tenant, jobs in self._jobs.items():
            for accepted in stores.of(tenant).unended():
                jobs[accepted.id] = Job(tenant, stores.of(tenant), accepted._replace(runs=accepted.runs + 1))

    def start(self) -> None:
        for job in self._all_jobs():
            self._begin(job)

    async def stop(self) -> None:
        self._stopping = True
        for job in (jobs := self._all_jobs()):
            job.interrupted.set()
        await asyncio.gather(*(is_set_within(job.ended, 1) for job in jobs))

    async def create(
        self, tenant: str, request: bytes, queued: dict[str, Any], history: bytes, is_open: bool, streams: bool
    ) -> Job:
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
        job, jobs = Job(tenant, self._stores.of(tenant), accepted), self._jobs[tenant]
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

    def running(self, tenant: str, response_id: str) -> Job | None:
        return self._jobs[tenant].get(response_id)

    async def cancel(self, job: Job) -> None:
        """Stops it, unless it completes first. The disk hears first, so that no restart undoes a cancellation."""
        if self._stopping:
            raise ApiError(503, "The server is shutting down. Cancel the response after its next start.")
        await job.store.mark_cancelled(job.id)
        job.cancelled = True
        job.interrupted.set()
        await job.ended.wait()
        if self.running(job.tenant, job.id):
            raise ApiError(503, "The response has stopped, and is stored as cancelled at the server's next start.")

    def _all_jobs(self) -> list[Job]:
        return [job for jobs in self._jobs.values() for job in jobs.values()]

    def _begin(self, job: Job) -> None:
        spawn("background response", self._see_through(job), lambda _: None)

    async def _see_through(self, job: Job) -> None:
        try:
            if job.accepted.runs:
                with contextlib.suppress(DiskError):
                    await job.store.count_run(job.id)
            answer = await self._run(job)
            if job.outcome is None and self._stopping and not job.cancelled:
                message = "The server is shutting down. The response is run again after its next start."
                job.add_event("error", code="server_error", message=message, param=None)
                return
            outcome = job.outcome or await _unfinished_outcome(job, answer)
            last_events = job.events[-2:] if job.events[-1:] == [_END_OF_STREAM] else job.events[-1:]
            await job.store.end(job.id, outcome, b"".join(job.events), b"".join(last_events))
            del self._jobs[job.tenant][job.id]
        finally:
            job.end()

    async def _run(self, job: Job) -> Answer:
        """Runs the request until it has an outcome, is refused or is interrupted."""

        def on_wait(reason: str | None) -> None:
            if reason:
                job.mark_queued()

        call = Call(
            self._app,
            OwnCall(job.tenant),
            "/v1/responses",
            job.accepted.request,
            job.id,
            job.interrupted,
            headers=[(b"openresponses-version", b"1")] if job.accepted.is_open else [],
            scope={RUNNING_JOB: job},
            on_events=job.add_events if job.accepted.streams else None,
            model=job.response["model"],
            outages=self._outages,
            on_wait=on_wait,
            deadline=time.time() + _MOST_WAITING_SECONDS,
        )
        while True:
            job.mark_queued()
            job.add_event("response.created", response=job.response)
            if job.cancelled or self._stopping:
                return Answer()
            answer = await call.answer()
            lost_its_model = answer.status == 200 and job.outcome is None  # in mid-stream, and so it begins anew
            if not lost_its_model or await is_set_within(job.interrupted, _SECONDS_BETWEEN_RUNS):
                return answer


def stored_events(events: bytes, after: int) -> bytes:
    """Those of a stored stream that follow a sequence number."""
    first = int(msgspec.json.decode(events.partition(b"data: ")[2].partition(b"\n")[0])["sequence_number"])
    return b"\n\n".join(events.split(b"\n\n")[max(0, after + 1 - first) :])


async def _unfinished_outcome(job: Job, answer: Answer) -> StoredResponse:
    """Ends a response that was cancelled or refused. It has no output, and keeps its input."""
    history = await job.store.accepted_history(job.id)
    if job.cancelled:
        event, response = "response.incomplete", job.response | {"status": "cancelled"}
    else:
        code = "invalid_prompt" if answer.status == 400 else "server_error"
        error = {"code": code, "message": answer.error().message}
        event, response = "response.failed", job.response | {"status": "failed", "error": error}
    job.outcome = StoredResponse(msgspec.json.encode(response), history or b"[]")
    job.add_event(event, response=response)
    if job.accepted.streams and job.accepted.is_open:
        job.add_events(_END_OF_STREAM)
    return job.outcome
