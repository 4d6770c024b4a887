"""One model of the registry: its state, its callers, and what it keeps from one load to the next."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import structlog

from config.file_stamps import FilesChangedError, FileStamps
from config.settings import Settings
from server.inference.api_caller import ApiCaller
from server.inference.loaded_model import LoadedModel
from server.inference.metrics import Metrics
from server.inference.response_store import ResponseStores
from server.registry.planner import PlannedModel
from server.startup.assembly import assemble_beside
from server.worker.process import WorkerProcess
from server.worker.supervisor import warn_of_changed_files

log = structlog.get_logger()
State = Literal["unloaded", "waiting", "loading", "loaded", "unloading", "failed"]

LINGER_SECONDS = 1.0  # for which background work counts as going on, since a batch pauses between its lines
LEAST_TURN_SECONDS = 15.0
_TURNS_OF_WAITING = 4  # before each turn, so that clients have at least four fifths of the time


@dataclass
class BackgroundTurn:
    """The time in which a model's background work, which otherwise gives way to clients, has the memory to itself."""

    seconds: float  # at least as long as the model takes to load
    is_running: bool = False
    _last_chance: float = 0.0  # when the latest turn ended, or the latest claim for one failed
    _failed_claims: int = 0  # since the latest turn

    @property
    def claim_seconds(self) -> float:
        """How long the models in the way may be kept from new requests, while they finish those that they have.

        It doubles with each failure, so that the turn comes in the end however long those requests are.
        """
        return float(self.seconds * 2**self._failed_claims)

    def is_due(self, waiting_since: float, now: float) -> bool:
        """Whether background work that arrived at `waiting_since` has been passed over for long enough."""
        return now >= max(waiting_since, self._last_chance) + _TURNS_OF_WAITING * self.claim_seconds

    def postpone(self, now: float) -> None:
        """Notes that a claim for the turn has failed."""
        self._last_chance = now
        self._failed_claims += 1

    def end(self, now: float) -> None:
        self.is_running = False
        self._last_chance = now
        self._failed_claims = 0


class RegisteredModel:
    """A model that the server serves, whether or not it is in memory. `ModelLoader` decides when it is.

    A resident model was loaded before the server listened, and is unloaded only in order to be loaded afresh. Any
    other is loaded on demand, within its plan's share of the memory. If it gives way while it has requests, it is
    suspended: it loses its worker, and keeps `loaded`.
    """

    def __init__(
        self,
        settings: Settings,
        responses: ResponseStores,
        planned: PlannedModel | None = None,
        resident: LoadedModel | None = None,
    ) -> None:
        """`resident` is the first load of a resident model. Any other is `planned`, unless its files cannot be read."""
        self.settings = settings
        self.name = settings.model_names[0]
        self.planned = planned
        self.resident = resident  # its latest load, which still answers the status routes until the next is ready
        self.loaded = resident
        self.state: State = "loaded" if resident else "unloaded"
        self.metrics: Metrics | None = resident.service.metrics if resident else None  # from its first load on
        self.queued: set[ApiCaller] = set()  # the callers that wait for it to load
        self.admitted: set[ApiCaller] = set()  # those whose requests it has
        self.turn = BackgroundTurn(LEAST_TURN_SECONDS)
        self.yielding = False  # it takes no further request, since another model has long waited for its memory
        self.loads = 0
        self.loaded_at = 0.0
        self.unloaded_at = 0.0
        self.failure = ""
        self.failures = 0
        self.failed_at = 0.0
        self.last_used = -math.inf  # by a client
        self.last_used_in_background = -math.inf
        # What a change of its files is measured against: those of its plan or, if it is resident, of its latest load.
        source = planned or resident
        self.known_files = source.files if source else FileStamps()
        self._responses = responses
        self._first_worker: WorkerProcess | None = None  # of the load under way, or of `loaded`
        self._last_files: FileStamps | None = None  # of the latest load, unless their change has been warned of

    @property
    def reporting(self) -> LoadedModel | None:
        """The load that speaks for it in the status routes, if there is one."""
        return self.loaded if self.state == "loaded" else self.resident

    @property
    def waiting(self) -> int:
        """How many requests wait for it to load, with those that were paused when it gave way."""
        paused = self.loaded.link.stats.waiting if self.loaded and self.state != "loaded" else 0
        return len(self.queued) + paused

    @property
    def holds_memory(self) -> bool:
        return self.state in ("loading", "loaded", "unloading")

    @property
    def is_suspended(self) -> bool:
        return self.loaded is not None and self.state == "unloaded"

    @property
    def is_busy(self) -> bool:
        """Whether a client waits for a reply that is under way."""
        return any(caller.is_waiting for caller in self.admitted)

    @property
    def is_awaited(self) -> bool:
        """Whether a client waits for it to load. One that only has the rest of a finished reply to read does not."""
        if any(caller.is_waiting for caller in self.queued):
            return True
        return self.is_busy and self.loaded is not None and bool(self.loaded.link.waiting)

    @property
    def background_since(self) -> float | None:
        """When its oldest background work arrived, if it has any."""
        return min((caller.arrived for caller in self.queued | self.admitted if caller.is_stored_work), default=None)

    @property
    def is_wanted(self) -> bool:
        """Whether anything would advance if it were loaded."""
        return self.is_awaited or self.background_since is not None

    @property
    def works_in_background(self) -> bool:
        """Whether it has background work, or had some a moment ago."""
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
        return not any(self.admits(caller) for caller in self.queued)

    def admits(self, caller: ApiCaller) -> bool:
        """Whether it can take the caller's request at once. Background work never keeps it from giving way."""
        if self.loaded and self.loaded.files_changed:  # it is about to be unloaded, and the caller can have the next
            return False
        return self.state == "loaded" and (caller.is_stored_work or not self.yielding)

    def replan(self, planned: PlannedModel) -> None:
        """Takes a new plan, for its next load."""
        self.planned = planned
        self.known_files = planned.files

    def note_files(self, files: FileStamps) -> None:
        """Watches these files too, since a link may lead to another folder by now."""
        self.known_files |= files

    async def load(self) -> None:
        """Starts its worker. A suspended model gets one that takes up its requests."""
        self.state = "loading"
        started = time.monotonic()
        if self.planned:
            log.info("model_loading", message=f"Loading {self.name}.", share_bytes=self.planned.share)
        if self.loaded:
            await self.loaded.resume()
        else:
            self.loaded = await self._assemble()
            await self.loaded.start()
        self.state = "loaded"
        self.loads += 1
        self.loaded_at = time.monotonic()
        if self.is_busy:  # a paused reply has caught up
            self.last_used = self.loaded_at
        self.turn.seconds = max(LEAST_TURN_SECONDS, self.loaded.worker.load_seconds)
        fields = {"worker_pid": self.loaded.worker.pid, "max_model_len": self.loaded.service.max_model_len}
        if self.resident:
            self.resident = self.loaded
            self.known_files = self.loaded.files
            message = f"{self.name} has been loaded afresh, and is ready."
            log.info("model_reloaded", message=message, **fields, seconds=round(self.loaded_at - self.unloaded_at, 3))
        else:
            message = f"{self.name} is ready."
            log.info("model_ready", message=message, seconds=round(self.loaded_at - started, 3), **fields)

    async def suspend(self) -> None:
        """Frees its memory, and keeps its requests, which go on after the next `load`."""
        assert self.loaded
        self.state = "unloading"
        try:
            await self.loaded.suspend()
        finally:
            self.state = "unloaded"
            self.yielding = False

    async def unload(self, hurry: Callable[[], bool] = lambda: False) -> None:
        """Frees its memory, and fails any request that it still has."""
        self.state = "unloading" if self.holds_memory else "waiting"  # a suspended model has no memory to free
        loaded, self.loaded = self.loaded, None
        worker, self._first_worker = self._first_worker, None
        try:
            if loaded:
                self.unloaded_at = time.monotonic()
                if loaded.files_changed:
                    self._last_files = None
                await loaded.close(hurry)
        finally:
            if worker:
                worker.end()
            self.state = "unloaded"
            self.yielding = False

    def fail(self, reason: str) -> None:
        """Notes that it cannot be served for now, and logs why."""
        self.state = "failed"
        self.failure = reason
        self.failed_at = time.monotonic()
        self.failures += 1
        if self.resident:
            message = f"The model's files have changed, and cannot be loaded as they are. {reason}"
            log.error("model_reload_failed", message=f"{message} They are tried again as soon as they change.")
            self.resident.link.close_for_changed_files(message)  # which is what callers and /health are told
        else:
            message = f"{self.name} cannot be served, and is tried again when it is asked for. {reason}"
            log.error("model_failed", message=message, model_name=self.name)

    async def _assemble(self) -> LoadedModel:
        """Loads it from its files, with a new worker, and warns if they are not those of the last load."""
        settings = self.planned.settings if self.planned else self.settings
        self._first_worker = WorkerProcess()
        try:
            loaded = await assemble_beside(settings, self._first_worker, self._responses, self.metrics)
        except FilesChangedError as error:
            warn_of_changed_files(error)
            self._last_files = None
            raise
        if self._last_files and (paths := self._last_files.differences(loaded.files)):
            warn_of_changed_files(FilesChangedError(paths))
        self._last_files = loaded.files
        self.metrics = loaded.service.metrics
        self.metrics.follow(loaded.link)
        return loaded
