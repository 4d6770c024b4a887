"""Decides which models are in memory, and loads a model afresh when its files have changed.

A request waits for its model, and no model is unloaded while a client waits for a reply from it. Unread replies and
background work give way to clients, and go on later. Background work that has long given way gets a turn of its own.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine
from typing import Any

import structlog

from config.errors import StartupError, first_line
from config.file_stamps import FilesChangedError, FileStamps
from config.logs import name_model_in_logs
from config.sizes import format_size
from server.background import beside, is_set_within, spawn, unless
from server.errors import ApiError
from server.inference.api_caller import ApiCaller
from server.inference.loaded_model import LoadedModel
from server.registry.planner import ModelPlanner
from server.registry.registered_model import RegisteredModel
from server.startup.assembly import settled
from server.worker.link import BEING_RELOADED, SHUTTING_DOWN

log = structlog.get_logger()

PATIENCE_SECONDS = 30  # after which a model that waits for memory has the busy ones take no further requests
RETRY_SECONDS = 10  # for which a model's failure is repeated rather than tried again
QUIET_SECONDS = 3  # without a client's request, after which a model may be unloaded for new background work
LOOK_SECONDS = 0.1  # between two looks at what nobody announces: the time, and which clients are reading
_FILE_LOOK_SECONDS = 1
_RESIDENT_RETRY_SECONDS = 60  # after which a load that failed is tried again, even from files that look the same


class ModelLoader:
    """Admits callers to their models. Each model that is loaded or wanted has one task here, which sees to it."""

    def __init__(self, models: list[RegisteredModel], planner: ModelPlanner | None = None) -> None:
        """The planner is needed unless all the models are resident."""
        self.models = models
        self.is_draining = False
        self._planner = planner
        self._changed = asyncio.Event()
        self._claimants: dict[str, RegisteredModel] = {}  # by device: the one for which memory is being freed
        self._tasks: set[asyncio.Task[None]] = set()
        self._internal_failure: str | None = None
        self._closed = False

    @property
    def failure(self) -> str | None:
        """Why a resident model can no longer be served. The failure of any other is not the server's."""
        failures = (model.resident.failure for model in self.models if model.resident)
        return self._internal_failure or next(filter(None, failures), None)

    async def start(self) -> None:
        """Connects to the workers of the resident models, and begins to see to them."""
        for model in self.models:
            if model.resident:
                await model.resident.start()
                self._spawn("reload", self._keep_resident(model), self._give_up)

    async def enter(self, model: RegisteredModel, caller: ApiCaller) -> None:
        """Waits until the model is loaded, and admits the caller to it until `leave`."""
        if model.admits(caller):
            model.admitted.add(caller)
            return
        is_queue_full = sum(each.is_waiting for each in model.queued) >= model.settings.max_waiting_requests
        model.queued.add(caller)
        try:
            if model.resident:
                await self._wait_for_reload(model, model.resident, caller, is_queue_full)
            else:
                await self._wait_for_load(model, caller, is_queue_full)
            model.admitted.add(caller)
        finally:
            model.queued.remove(caller)
            self._notify()

    def leave(self, model: RegisteredModel, caller: ApiCaller) -> None:
        """Ends a caller's use of the model. It does nothing for one that was not admitted."""
        if caller not in model.admitted:
            return
        model.admitted.remove(caller)
        if caller.is_stored_work:
            model.last_used_in_background = time.monotonic()
        else:
            model.last_used = time.monotonic()
        self._notify()

    def drain(self) -> None:
        """Notes that the server is stopping, so that nobody waits for a resident model's next load."""
        self.is_draining = True
        for model in self.models:
            if model.resident:
                model.resident.link.drain()
        self._notify()

    async def close(self, hurry: Callable[[], bool] = lambda: False) -> None:
        """Unloads all the models, and refuses those who wait for one."""
        self._closed = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(*(model.unload(hurry) for model in self.models))
        self._notify()

    # Waiting for a model.

    async def _wait_for_load(self, model: RegisteredModel, caller: ApiCaller, is_queue_full: bool) -> None:
        """Waits for a model that is loaded on demand, and begins its load if nobody else has."""
        if caller.is_waiting and is_queue_full:
            most = model.settings.max_waiting_requests
            message = f"{most} requests already wait for {model.name} to load (max-waiting-requests)."
            raise ApiError(429, f"{message} Try again shortly.", code="queue_full")
        earlier_failures = model.failures
        while not model.admits(caller):
            if self._closed:
                raise ApiError(503, SHUTTING_DOWN)
            is_recent = model.failures != earlier_failures or time.monotonic() < model.failed_at + RETRY_SECONDS
            if model.state == "failed" and is_recent:
                message = f"The model {model.name!r} cannot be served. {model.failure}"
                raise ApiError(503, message, "model", "model_failed")
            if model.state in ("unloaded", "failed") and not model.is_suspended:
                model.state = "waiting"
                self._spawn("model", self._keep(model))
            await self._changed.wait()

    async def _wait_for_reload(
        self, model: RegisteredModel, last_load: LoadedModel, caller: ApiCaller, is_queue_full: bool
    ) -> None:
        """Waits for a resident model's next load, or else raises the 503 with which the last one ended.

        Stored work does not wait here. It tries again by itself, and meanwhile tells its owner why it waits.
        """
        if not (caller.is_stored_work or is_queue_full or self.is_draining):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(last_load.supervisor.load_timeout):
                    while not (model.admits(caller) or model.state == "failed" or self.is_draining):
                        await self._changed.wait()
        if self.is_draining:
            raise ApiError(503, SHUTTING_DOWN)
        if not model.admits(caller):
            raise await last_load.link.closes()

    # A model's life, from one load to the next.

    async def _keep_resident(self, model: RegisteredModel) -> None:
        """Loads a resident model afresh whenever its files have changed, until its worker is given up.

        It tries until it succeeds: files that do not load may be half written, and a restart would not mend them.
        """
        while not self.failure:
            await self._keep(model)

    async def _keep(self, model: RegisteredModel) -> None:
        """Sees one load through: until it is unloaded with no request, its files change or its worker is given up."""
        name_model_in_logs(model.settings)
        files = None
        try:
            if not model.loaded:
                files = await self._wait_for_saved_files(model)
                await self._load(model)
            if model.loaded:
                await self._serve(model, model.loaded)
        except FilesChangedError as error:  # whoever still wants the model has it loaded afresh
            model.note_files(error.files)
            await model.unload()
        except Exception as error:
            await self._handle_failure(model, error, files)
        finally:
            self._notify()

    async def _wait_for_saved_files(self, model: RegisteredModel) -> FileStamps | None:
        """Waits until a model's changed files seem complete, and plans it anew unless it is resident.

        It also plans a model whose files could not be read so far. It returns the stamps, if it has waited for any.
        """
        if model.planned and not model.known_files.changed():
            return None
        files = await settled(model.known_files) if model.planned or model.resident else None
        if not model.resident:
            assert self._planner
            planner = self._planner
            model.replan(await beside(lambda: planner.plan_again(model.name)))
        return files

    async def _load(self, model: RegisteredModel) -> None:
        """Loads it once there is room, unless it is no longer wanted by then."""
        model.state = "waiting"
        if model.resident or await self._make_room(model):
            has_turn = model.is_turn_due
            await model.load()
            if has_turn:
                model.turn.is_running = True
                self._spawn("background turn", self._see_turn_through(model))
        else:
            model.state = "unloaded"
        self._notify()

    async def _serve(self, model: RegisteredModel, loaded: LoadedModel) -> None:
        """Waits for the end of a load, and unloads what is left of it."""
        with contextlib.suppress(ApiError):  # the link has closed
            await unless(self._resume_when_wanted(model), loaded.link.closes())
        if loaded.failure:
            if model.resident:  # the server stops
                return
            raise StartupError(loaded.failure)
        if model.loaded is loaded:
            await model.unload()

    async def _resume_when_wanted(self, model: RegisteredModel) -> None:
        """Loads it again after each suspension, and returns if the requests that were paused have all ended."""
        while True:
            if not model.is_suspended:
                await self._changed.wait()
            elif model.is_wanted:
                await self._load(model)
            elif model.admitted:
                await self._look_again()
            else:
                return

    async def _handle_failure(self, model: RegisteredModel, error: Exception, files: FileStamps | None) -> None:
        """Marks a model as failed. For a resident one, it then waits until its `files` are worth another try."""
        if isinstance(error, StartupError):
            reason = str(error)
        elif model.resident:  # a library may meet a half-written file with any error
            reason = f"{first_line(error)}."
        else:
            log.exception("task_failed", message="Loading a model met an internal error.", task="model")
            reason = f"Loading it met an internal error: {error!r}"
        if model.loaded:
            model.loaded.link.close(f"The model {model.name!r} cannot be served. {reason}")
        await model.unload()
        if not model.resident:
            model.fail(reason)
            return
        files = files or model.known_files
        if await beside(files.changed):  # a save was still under way
            return
        model.fail(reason)
        self._notify()
        deadline = time.monotonic() + _RESIDENT_RETRY_SECONDS
        while time.monotonic() < deadline and not await beside(files.changed):
            await asyncio.sleep(_FILE_LOOK_SECONDS)
        model.state = "waiting"
        model.resident.link.close_for_changed_files(BEING_RELOADED)

    async def _see_turn_through(self, model: RegisteredModel) -> None:
        """Ends the turn of its background work. The time counts from the first answer, since prompts are read again."""
        try:
            assert model.loaded
            link = model.loaded.link
            earlier_answers = link.answers
            started = time.monotonic()
            while model.state == "loaded" and model.works_in_background:
                if link.answers == earlier_answers:
                    started = time.monotonic()
                elif time.monotonic() >= started + model.turn.seconds:
                    return
                await self._look_again()
        finally:
            model.turn.end(time.monotonic())
            self._notify()

    # Making room in a device's memory.

    async def _make_room(self, model: RegisteredModel) -> bool:
        """Frees its shares, or gives False if it is no longer wanted. Others give way only once that would be enough.

        It claims all its devices or none, so that two models never each hold one that the other waits for.
        """
        assert model.planned
        devices = list(model.planned.shares)
        share = model.planned.share
        unawaited_at = time.monotonic()  # the latest time that no client waited for it
        unclaimed_at = unawaited_at  # the latest time that it had no claim on the memory
        has_logged = False
        try:
            while model.is_wanted:
                now = time.monotonic()
                if not model.is_awaited:
                    unawaited_at = now
                if self._claimants.get(devices[0]) is not model:
                    unclaimed_at = now
                elif model.is_turn_due and now >= unclaimed_at + model.turn.claim_seconds:
                    model.turn.postpone(now)
                insists = model.is_turn_due or (model.is_awaited and now >= unawaited_at + PATIENCE_SECONDS)
                if all(self._may_claim(model, device) for device in devices):
                    shortages = self._shortages(model)
                    if not shortages:
                        return True
                    if holder := self._first_to_give_way(model, shortages):
                        self._claimants |= dict.fromkeys(devices, model)
                        await self._evict(holder, model)
                        continue
                    if insists:
                        self._claimants |= dict.fromkeys(devices, model)
                        for device, lacking in shortages.items():
                            _hold_back_requests(self._holders(device), lacking)
                if not insists:
                    self._release_claims(model)
                if not has_logged:
                    has_logged = True
                    message = f"{model.name} needs {format_size(share)}, and waits for other models to give way."
                    log.info("model_waiting", message=message, share_bytes=share)
                await self._look_again()
            return False
        finally:
            self._release_claims(model)

    def _shortages(self, model: RegisteredModel) -> dict[str, int]:
        """The bytes that its share lacks beside those of the loaded models, on each device where it lacks any."""
        assert model.planned and self._planner
        shortages = {}
        for device, share in model.planned.shares.items():
            lacking = share + sum(self._holders(device).values()) - self._planner.available[device]
            if lacking > 0:
                shortages[device] = lacking
        return shortages

    def _first_to_give_way(self, model: RegisteredModel, shortages: dict[str, int]) -> RegisteredModel | None:
        """The holder to unload next, if those that would give way now make up what is lacking on every device."""
        ready: list[RegisteredModel] = []
        for device, lacking in shortages.items():
            shares = {each: share for each, share in self._holders(device).items() if self._gives_way(each, model)}
            if sum(shares.values()) < lacking:
                return None
            ready += shares
        return ready[0]

    def _models_on(self, device: str) -> list[RegisteredModel]:
        return [each for each in self.models if each.planned and device in each.planned.shares]

    def _holders(self, device: str) -> dict[RegisteredModel, int]:
        """The models that hold the device's memory, with their shares. The first is the one to be unloaded first."""
        holders = [each for each in self._models_on(device) if each.holds_memory]
        holders.sort(key=lambda each: (not each.can_give_way, each.is_wanted, each.last_used))
        return {each: each.planned.shares[device] for each in holders if each.planned}

    def _may_claim(self, model: RegisteredModel, device: str) -> bool:
        """Whether it may take memory. Background work lets clients go first, unless its turn is due."""
        if self._claimants.get(device, model) is not model:
            return False
        if model.is_awaited or model.is_turn_due:
            return True
        return not any(each.state == "waiting" and each.is_awaited for each in self._models_on(device))

    def _gives_way(self, holder: RegisteredModel, wanted: RegisteredModel) -> bool:
        """Whether the holder may be unloaded for the wanted model at this moment.

        Background work whose turn is not due takes only a model that has nothing to do, and that no client has used
        for a while, or it would take it between any two requests. It waits longer if it has had to give way before.
        """
        if not holder.can_give_way:
            return False
        if wanted.is_awaited or wanted.is_turn_due:
            return True
        if holder.works_in_background:
            return False
        quiet_seconds = wanted.turn.seconds if wanted.admitted else QUIET_SECONDS
        return time.monotonic() >= holder.last_used + quiet_seconds

    def _release_claims(self, model: RegisteredModel) -> None:
        for device in [device for device, claimant in self._claimants.items() if claimant is model]:
            del self._claimants[device]
            for each in self._models_on(device):
                each.yielding = False
            self._notify()

    async def _evict(self, holder: RegisteredModel, wanted: RegisteredModel) -> None:
        """Frees the holder's memory for the wanted model. Any requests that it has are paused."""
        now = time.monotonic()
        paused = len(holder.admitted)
        if now >= holder.loaded_at + holder.turn.seconds:  # which was as good as a turn for its background work
            holder.turn.end(now)
        if paused:
            await holder.suspend()
            message = (
                f"Unloaded {holder.name} to make room for {wanted.name}. "
                "Its unread replies and background work are paused until it is loaded again."
            )
        else:
            await holder.unload()
            message = f"Unloaded {holder.name}, which was idle, to make room for {wanted.name}."
        log.info("model_unloaded", message=message, model_name=holder.name, paused_requests=paused)
        self._notify()

    # Tasks, and waking them.

    def _spawn(
        self, name: str, work: Coroutine[Any, Any, None], on_failure: Callable[[str], None] = lambda reason: None
    ) -> None:
        task = spawn(name, work, on_failure)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _give_up(self, reason: str) -> None:
        """Has the server stop, since a resident model would not be loaded afresh when it has to be."""
        self._internal_failure = reason

    def _notify(self) -> None:
        """Wakes all that wait for a model's state or its callers to change."""
        self._changed.set()
        self._changed = asyncio.Event()

    async def _look_again(self) -> None:
        await is_set_within(self._changed, LOOK_SECONDS)


def _hold_back_requests(holders: dict[RegisteredModel, int], lacking: int) -> None:
    """Has the busy models take no further requests, among the first holders whose shares make up what is lacking."""
    for holder, share in holders.items():
        if lacking > 0 and holder.is_busy:
            holder.yielding = True
        lacking -= share
