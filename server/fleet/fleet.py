"""Decides which models are in memory. A request waits for its model, and no busy model is unloaded."""

import asyncio
import contextlib
import time
from collections.abc import Callable

import structlog

from config.errors import StartupError
from config.logs import name_model_in_logs
from config.sizes import format_size
from server.background import spawn
from server.errors import ApiError
from server.fleet.member import Member, beside
from server.fleet.survey import Surveyed
from server.worker.link import SHUTTING_DOWN

log = structlog.get_logger()

PATIENCE_SECONDS = 30  # after which a model that waits for memory has the busy ones take no further requests
RETRY_SECONDS = 10  # for which a model's failure is repeated rather than tried again


class Fleet:
    def __init__(self, members: list[Member], available: dict[str, int], survey: Callable[[str], Surveyed]) -> None:
        """`available` is each device's memory, and `survey` plans a model that could not be planned at start."""
        self.members, self._available, self._survey = members, available, survey
        self._changed = asyncio.Event()
        self._claimants: dict[str, Member] = {}  # by device: the one for which memory is being freed
        self._tasks: set[asyncio.Task[None]] = set()
        self._closed = False

    async def enter(self, member: Member) -> None:
        """Waits until the model is loaded, and keeps it so until `leave`."""
        if member.waiting >= (most := member.settings.max_waiting_requests):
            message = (
                f"{most} requests already wait for {member.name} to load (max-waiting-requests). Try again shortly."
            )
            raise ApiError(429, message, code="queue_full")
        failures, member.waiting = member.failures, member.waiting + 1
        try:
            while member.state != "loaded" or member.yielding:
                if self._closed:
                    raise ApiError(503, SHUTTING_DOWN)
                is_fresh = member.failures != failures or time.monotonic() < member.failed_at + RETRY_SECONDS
                if member.state == "failed" and is_fresh:
                    message = f"The model {member.name!r} cannot be served. {member.failure}"
                    raise ApiError(503, message, "model", "model_failed")
                if member.state in ("unloaded", "failed"):
                    member.state = "waiting"
                    self._tasks.add(task := spawn("model", self._keep(member), lambda _: None))
                    task.add_done_callback(self._tasks.discard)
                await self._changed.wait()
            member.busy += 1
        finally:
            member.waiting -= 1
            self._notify()

    def leave(self, member: Member) -> None:
        member.busy, member.last_used = member.busy - 1, time.monotonic()
        self._notify()

    async def close(self) -> None:
        self._closed = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(*(member.unload() for member in self.members))
        self._notify()

    def _notify(self) -> None:
        changed, self._changed = self._changed, asyncio.Event()
        changed.set()

    async def _keep(self, member: Member) -> None:
        """Loads it, and stays until it is unloaded or its worker has been given up."""
        name_model_in_logs(member.settings)
        try:
            member.surveyed = member.surveyed or await beside(lambda: self._survey(member.name))
            if not await self._make_room(member, member.surveyed):
                member.state = "unloaded"
                return
            await member.load()
            self._notify()
            app = member.app
            assert app
            await app.link.closes()
            if app.failure:
                raise StartupError(app.failure)
        except Exception as error:
            if not isinstance(error, StartupError):
                log.exception("task_failed", message="Loading a model met an internal error.", task="model")
            await member.unload()
            member.fail(
                str(error) if isinstance(error, StartupError) else f"Loading it met an internal error: {error!r}"
            )
        finally:
            self._notify()

    async def _make_room(self, member: Member, surveyed: Surveyed) -> bool:
        """False if nobody waits for it any more. Others are unloaded only once that would be enough."""
        device, deadline, told = surveyed.device, time.monotonic() + PATIENCE_SECONDS, False
        try:
            while member.waiting:
                others = {
                    each: each.surveyed.share
                    for each in self.members
                    if each.holds_memory and each.surveyed and each.surveyed.device == device
                }
                lacking = surveyed.share + sum(others.values()) - self._available[device]
                by_age = sorted(others, key=lambda each: (not each.is_idle, each.last_used))
                if self._claimants.get(device, member) is member:
                    if lacking <= 0:
                        return True
                    if sum(others[each] for each in others if each.is_idle) >= lacking:
                        self._claimants[device] = member
                        await self._unload(by_age[0], member)
                        continue
                    if time.monotonic() >= deadline:
                        self._claimants[device] = member
                        for each in by_age:
                            each.yielding |= lacking > 0 and each.busy > 0
                            lacking -= others[each]
                if not told:
                    message = (
                        f"{member.name} needs {format_size(surveyed.share)}, and waits for other models to be idle."
                    )
                    told = True
                    log.info("model_waiting", message=message, share_bytes=surveyed.share)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(left if (left := deadline - time.monotonic()) > 0 else None):
                        await self._changed.wait()
            return False
        finally:
            if self._claimants.get(device) is member:
                del self._claimants[device]
                for each in self.members:
                    each.yielding &= not (each.surveyed and each.surveyed.device == device)
                self._notify()

    async def _unload(self, idle: Member, wanted: Member) -> None:
        await idle.unload()
        message = f"Unloaded {idle.name}, which was idle, to make room for {wanted.name}."
        log.info("model_unloaded", message=message, model_name=idle.name)
        self._notify()
