"""One model among several: loads it, unloads it, and keeps its counts from one load to the next."""

import math
import time
from typing import Literal

import structlog

from config.file_stamps import FilesChangedError, FileStamps
from config.settings import Settings
from server.fleet import background_turn
from server.fleet.lease import Lease
from server.fleet.survey import Surveyed
from server.http.served_app import ServedApp
from server.inference.metrics import Metrics
from server.inference.response_store import ResponseStores
from server.inference.service import Service
from server.startup.assembly import assemble_beside
from server.worker.process import WorkerProcess
from server.worker.supervisor import warn_of_changed_files

log = structlog.get_logger()
State = Literal["unloaded", "waiting", "loading", "loaded", "unloading", "failed"]

LINGER_SECONDS = 1.0  # for which background work counts as going on, since a batch pauses between its lines


class Member:
    """A model that gives way while it has requests is suspended: it loses its worker, and keeps its `app`."""

    def __init__(self, settings: Settings, surveyed: Surveyed | None, responses: ResponseStores) -> None:
        self.settings, self.name, self.surveyed = settings, settings.model_names[0], surveyed
        self.state: State = "unloaded"
        self.app: ServedApp | None = None
        self.metrics: Metrics | None = None  # from its first load on
        self.queued: set[Lease] = set()  # the requests that wait to be passed to `app`
        self.leases: set[Lease] = set()  # those that have been
        self.turn = background_turn.BackgroundTurn(background_turn.LEAST_SECONDS)
        self.loads = self.failures = 0
        self.loaded_at = self.failed_at = 0.0
        self.last_used = -math.inf  # by a client
        self.last_used_in_background = -math.inf
        self.failure = ""
        self.yielding = False  # it takes no further request, since another model has long waited for its memory
        self._responses = responses
        self._service: Service | None = None
        self._worker: WorkerProcess | None = None
        self._files: FileStamps | None = None  # of the latest load, unless their change has been warned of

    @property
    def service(self) -> Service | None:
        """Its service while it is loaded."""
        return self._service if self.state == "loaded" else None

    @property
    def waiting(self) -> int:
        """How many requests wait for it to load, with those that were paused when it gave way."""
        paused = self.app.link.stats.waiting if self.app and self.state != "loaded" else 0
        return len(self.queued) + paused

    @property
    def holds_memory(self) -> bool:
        return self.state in ("loading", "loaded", "unloading")

    @property
    def is_suspended(self) -> bool:
        return self.app is not None and self.state == "unloaded"

    @property
    def is_busy(self) -> bool:
        """Whether a client waits for a reply that is under way."""
        return any(lease.is_awaited for lease in self.leases)

    @property
    def is_awaited(self) -> bool:
        """Whether a client waits for it to load. One that only has the rest of a finished reply to read does not."""
        if any(lease.is_awaited for lease in self.queued):
            return True
        return self.is_busy and self.app is not None and bool(self.app.link.waiting)

    @property
    def background_since(self) -> float | None:
        """When its oldest background work arrived, if it has any."""
        return min((lease.arrived for lease in self.queued | self.leases if lease.is_background_work), default=None)

    @property
    def is_wanted(self) -> bool:
        """Whether anything would advance if it were loaded."""
        return self.is_awaited or self.background_since is not None

    @property
    def works_in_background(self) -> bool:
        lingers = time.monotonic() < self.last_used_in_background + LINGER_SECONDS
        return lingers or self.background_since is not None

    @property
    def is_turn_due(self) -> bool:
        """Whether its background work has been passed over for long enough to claim the memory."""
        since = self.background_since
        return since is not None and self.turn.is_due(since, time.monotonic())

    @property
    def can_give_way(self) -> bool:
        """Whether it is loaded, and whatever requests it has may be paused."""
        if self.state != "loaded" or self.is_busy or self.turn.is_running:
            return False
        return not any(self.admits(lease) for lease in self.queued)

    def admits(self, lease: Lease) -> bool:
        """Whether the request can be passed to `app` at once. Background work never keeps it from giving way."""
        if self.app and self.app.files_changed:  # it is about to be unloaded, and the request can have the next load
            return False
        return self.state == "loaded" and (lease.in_background or not self.yielding)

    async def load(self) -> None:
        """Starts its worker. A suspended model gets one that takes up its requests."""
        assert self.surveyed
        self.state, started = "loading", time.monotonic()
        log.info("model_loading", message=f"Loading {self.name}.", share_bytes=self.surveyed.share)
        if self.app:
            await self.app.resume()
        else:
            await self._assemble(self.surveyed.settings)
        assert self.app and self._service
        self.state = "loaded"
        self.loads += 1
        self.loaded_at = time.monotonic()
        if self.is_busy:  # a paused reply has caught up
            self.last_used = self.loaded_at
        self.turn.seconds = max(background_turn.LEAST_SECONDS, self.app.worker.load_seconds)
        log.info(
            "model_ready",
            message=f"{self.name} is ready.",
            seconds=round(self.loaded_at - started, 3),
            worker_pid=self.app.worker.pid,
            max_model_len=self._service.max_model_len,
        )

    async def suspend(self) -> None:
        """Returns once its memory is free. Its requests go on after the next `load`."""
        assert self.app
        self.state = "unloading"
        try:
            await self.app.suspend()
        finally:
            self.state, self.yielding = "unloaded", False

    async def unload(self) -> None:
        """Returns once its memory is free. It fails any request that it still has."""
        app, service, worker = self.app, self._service, self._worker
        self.state = "unloading" if self.holds_memory else "waiting"  # a suspended model has no memory to free
        self.app = self._service = self._worker = None
        try:
            if app and service:
                if app.files_changed:
                    self._files = None
                await service.link.blocks_written()
                await app.drain(hurry=lambda: True)
                service.close()
        finally:
            if worker:
                worker.end()
            self.state, self.yielding = "unloaded", False

    def fail(self, reason: str) -> None:
        self.state, self.failure, self.failed_at, self.failures = "failed", reason, time.monotonic(), self.failures + 1
        message = f"{self.name} cannot be served, and is tried again when it is asked for. {reason}"
        log.error("model_failed", message=message, model_name=self.name)

    async def _assemble(self, settings: Settings) -> None:
        self._worker = WorkerProcess()
        try:
            app, service = await assemble_beside(settings, self._worker)
        except FilesChangedError as error:
            warn_of_changed_files(error)
            self._files = None
            raise
        self.app, self._service = app, service
        if self._files and (paths := self._files.differences(app.files)):
            warn_of_changed_files(FilesChangedError(paths))
        self._files = app.files
        self.metrics = service.metrics = self.metrics or service.metrics
        self.metrics.follow(service.link)
        service.responses = self._responses
        await app.start()
