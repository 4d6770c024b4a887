"""Responses that run without their client. One that a restart cuts off is run again from its start."""

import asyncio
import contextlib
import sqlite3
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import msgspec
from starlette.types import ASGIApp

from server.background import is_set_within, spawn
from server.errors import ApiError
from server.http.scope import OwnCall
from server.inference.response_store import ResponseStore, ResponseStores, Stored
from server.jobs.own_call import Answer, Call
from server.store.records import DiskError, Records

RUNNING_JOB = "octavo.job"  # in the scope of the call that runs one
_NUMBERS_IN_A_RUN = 10**7  # so that a client that resumes across a restart misses none of the new events


@dataclass(eq=False)
class Job:
    id: str
    tenant: str
    runs: int  # that were begun before this one
    is_open: bool
    streams: bool
    request: bytes
    response: dict[str, Any]  # as it stands, without any output
    events: list[bytes] = field(default_factory=list)
    interrupted: asyncio.Event = field(default_factory=asyncio.Event)
    cancelled: bool = False
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    grown: asyncio.Event = field(default_factory=asyncio.Event)  # a new one each time

    @property
    def first_number(self) -> int:
        return self.runs * _NUMBERS_IN_A_RUN

    def add_events(self, body: bytes) -> None:
        self.events += [event + b"\n\n" for event in body.split(b"\n\n") if event.startswith((b"event:", b"data:"))]
        self.grown.set()
        self.grown = asyncio.Event()

    def add_event(self, kind: str, **fields: Any) -> None:
        if self.streams:
            data = msgspec.json.encode(
                {"type": kind, **fields, "sequence_number": self.first_number + len(self.events)}
            )
            self.add_events(b"event: %b\ndata: %b" % (kind.encode(), data))

    async def follow(self, after: int, keep_alive: float) -> AsyncIterator[bytes]:
        sent = max(0, after + 1 - self.first_number)
        while sent < len(self.events) or not self.ended.is_set():
            if events := self.events[sent:]:
                sent += len(events)
                yield b"".join(events)
            elif not await is_set_within(self.grown, keep_alive or None):
                yield b": keep-alive\n\n"


class BackgroundResponses:
    def __init__(self, app: ASGIApp, records: Records, stores: ResponseStores, owners: dict[str, str]) -> None:
        self._app, self._records, self._stores, self._owners = app, records, stores, owners
        self._jobs: dict[tuple[str, str], Job] = {}  # by tenant and id
        self._stopping = False
        tenants = {owner: tenant for tenant, owner in owners.items()}
        query = "SELECT * FROM background ORDER BY rowid"
        rows = records.read_now(lambda connection: connection.execute(query).fetchall())
        for job_id, owner, runs, is_open, streams, request, response in rows:
            if owner in tenants:
                job = Job(job_id, tenants[owner], runs + 1, is_open, streams, request, msgspec.json.decode(response))
                self._jobs[job.tenant, job.id] = job

    def start(self) -> None:
        for job in list(self._jobs.values()):
            self._begin(job)

    async def stop(self) -> None:
        self._stopping = True
        for job in (jobs := list(self._jobs.values())):
            job.interrupted.set()
        await asyncio.gather(*(is_set_within(job.ended, 1) for job in jobs))

    async def create(self, job: Job) -> None:
        row = job.id, self._owners[job.tenant], job.is_open, job.streams, job.request, msgspec.json.encode(job.response)
        await self._records.write(lambda c: c.execute("INSERT INTO background VALUES (?, ?, 0, ?, ?, ?, ?)", row))
        self._jobs[job.tenant, job.id] = job
        self._begin(job)

    def running(self, tenant: str, response_id: str) -> Job | None:
        return self._jobs.get((tenant, response_id))

    async def cancel(self, job: Job) -> None:
        """It may complete instead."""
        job.cancelled = True
        job.interrupted.set()
        await job.ended.wait()
        if self.running(job.tenant, job.id):
            raise ApiError(503, "The server is shutting down. Cancel the response after its next start.")

    def _begin(self, job: Job) -> None:
        spawn("background response", self._see_through(job), lambda _: None)

    async def _see_through(self, job: Job) -> None:
        store = self._stores.of(job.tenant)
        try:
            answer = Answer() if job.id in store or self._stopping else await self._run(job)
            if job.id not in store and self._stopping and not job.cancelled:
                message = "The server is shutting down. The response is run again after its next start."
                job.add_event("error", code="server_error", message=message, param=None)
                return
            await store.consult(lambda store: _conclude(job, answer, store))
            del self._jobs[job.tenant, job.id]
            await self._note("DELETE FROM background WHERE id = ?", job)
        finally:
            job.ended.set()
            job.grown.set()

    async def _run(self, job: Job) -> Answer:
        if job.runs:
            await self._note("UPDATE background SET runs = runs + 1 WHERE id = ?", job)
        call = Call(self._app, OwnCall(job.tenant), "/v1/responses", job.request, job.id, job.interrupted)
        call.headers, call.scope = [(b"openresponses-version", b"1")] * job.is_open, {RUNNING_JOB: job}
        call.on_events = job.add_events if job.streams else None
        job.response = job.response | {"status": "in_progress"}
        return await call.answer()

    async def _note(self, statement: str, job: Job) -> None:
        def write(connection: sqlite3.Connection) -> None:
            connection.execute(statement, [job.id])

        with contextlib.suppress(DiskError):
            await self._records.write(write)


def events_id(response_id: str) -> str:
    """Under which the events of one that streamed are stored beside it."""
    return f"{response_id}/events"


def stored_events(stored: Stored, after: int) -> bytes:
    first = int(msgspec.json.decode(stored.response.partition(b"data: ")[2].partition(b"\n")[0])["sequence_number"])
    return b"\n\n".join(stored.response.split(b"\n\n")[max(0, after + 1 - first) :])


def _conclude(job: Job, answer: Answer, store: ResponseStore) -> None:
    """A response that ran to its end has stored itself."""
    if job.id not in store:
        ending: dict[str, Any] = {"status": "cancelled"}
        if not job.cancelled:
            message = "The response was too large for the server's store (response-store-bytes)."
            if answer.status != 200:
                message = msgspec.json.decode(answer.body)["error"]["message"]
            ending = {"status": "failed", "error": {"code": "server_error", "message": message}}
        store.put(job.id, Stored(msgspec.json.encode(response := job.response | ending), b"[]"))
        if job.cancelled or answer.status != 200:
            job.add_event("response.incomplete" if job.cancelled else "response.failed", response=response)
    if job.events:
        # They are several times its size, and worth less, so it must not be what makes room for them.
        response_entry = store.get(job.id) if job.id in store else None
        store.put(events_id(job.id), Stored(b"".join(job.events), b"[]"))
        if response_entry and job.id not in store:
            store.put(job.id, response_entry)
