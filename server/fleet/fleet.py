"""Decides which models are in memory.

A request waits for its model, and no model is unloaded while a client waits for a reply from it. Unread replies and
background work give way to clients, and go on later. Background work that has long given way gets a turn of its own.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine
from typing import Any

import structlog

from config.errors import StartupError
from config.file_stamps import FilesChangedError
from config.logs import name_model_in_logs
from config.sizes import format_size
from server.background import beside, is_set_within, spawn, unless
from server.errors import ApiError
from server.fleet.lease import Lease
from server.fleet.member import Member
from server.fleet.survey import Surveyed
from server.startup.assembly import settled
from server.worker.link import SHUTTING_DOWN

log = structlog.get_logger()

PATIENCE_SECONDS = 30  # after which a model that waits for memory has the busy ones take no further requests
RETRY_SECONDS = 10  # for which a model's failure is repeated rather than tried again
QUIET_SECONDS = 3  # without a client's request, after which a model may be unloaded for new background work
LOOK_SECONDS = 0.1  # between two looks at what nobody announces: the time, and which clients are reading


class Fleet:
    def __init__(self, members: list[Member], available: dict[str, int], survey: Callable[[str], Surveyed]) -> None:
        """`available` is each device's memory, and `survey` plans a model again, or for the first time."""
        self.members, self._available, self._survey = members, available, survey
        self._changed = asyncio.Event()
        self._claimants: dict[str, Member] = {}  # by device: the one for which memory is being freed
        self._tasks: set[asyncio.Task[None]] = set()
        self._closed = False

    async def enter(self, member: Member, lease: Lease) -> None:
        """Waits until the model is loaded, and passes it the request until `leave`."""
        most = member.settings.max_waiting_requests
        if lease.is_awaited and sum(each.is_awaited for each in member.queued) >= most:
            message = (
                f"{most} requests already wait for {member.name} to load (max-waiting-requests). Try again shortly."
            )
            raise ApiError(429, message, code="queue_full")
        failures = member.failures
        member.queued.add(lease)
        try:
            while not member.admits(lease):
                if self._closed:
                    raise ApiError(503, SHUTTING_DOWN)
                is_fresh = member.failures != failures or time.monotonic() < member.failed_at + RETRY_SECONDS
                if member.state == "failed" and is_fresh:
                    message = f"The model {member.name!r} cannot be served. {member.failure}"
                    raise ApiError(503, message, "model", "model_failed")
                if member.state in ("unloaded", "failed") and not member.is_suspended:
                    member.state = "waiting"
                    self._spawn("model", self._keep(member))
                await self._changed.wait()
            member.leases.add(lease)
        finally:
            member.queued.remove(lease)
            self._notify()

    def leave(self, member: Member, lease: Lease) -> None:
        """Does nothing for a request that has not entered."""
        if lease not in member.leases:
            return
        member.leases.remove(lease)
        if lease.in_background:
            member.last_used_in_background = time.monotonic()
        else:
            member.last_used = time.monotonic()
        self._notify()

    async def close(self) -> None:
        self._closed = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(*(member.unload() for member in self.members))
        self._notify()

    def _spawn(self, name: str, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := spawn(name, work, lambda _: None))
        task.add_done_callback(self._tasks.discard)

    def _notify(self) -> None:
        changed, self._changed = self._changed, asyncio.Event()
        changed.set()

    async def _look_again(self) -> None:
        await is_set_within(self._changed, LOOK_SECONDS)

    async def _keep(self, member: Member) -> None:
        """Loads it, and stays until it is unloaded with no request, its files change or its worker is given up."""
        name_model_in_logs(member.settings)
        try:
            await self._plan(member)
            await self._load(member)
            if app := member.app:
                with contextlib.suppress(ApiError):  # the link has closed
                    await unless(self._resume_when_wanted(member), app.link.closes())
                if app.failure:
                    raise StartupError(app.failure)
                if member.app is app:
                    await member.unload()
        except FilesChangedError:  # whoever still waits has it loaded afresh
            await member.unload()
        except Exception as error:
            reason = str(error)
            if not isinstance(error, StartupError):
                log.exception("task_failed", message="Loading a model met an internal error.", task="model")
                reason = f"Loading it met an internal error: {error!r}"
            if member.app:
                member.app.link.close(f"The model {member.name!r} cannot be served. {reason}")
            await member.unload()
            member.fail(reason)
        finally:
            self._notify()

    async def _plan(self, member: Member) -> None:
        """Surveys a model that could not be read so far, or whose files have changed since."""
        if member.surveyed:
            if not member.surveyed.files.changed():
                return
            await settled(member.surveyed.files)
        member.surveyed = await beside(lambda: self._survey(member.name))

    async def _resume_when_wanted(self, member: Member) -> None:
        """Loads it again after each suspension, and returns if the requests that were paused have all ended."""
        while True:
            if not member.is_suspended:
                await self._changed.wait()
            elif member.is_wanted:
                await self._load(member)
            elif member.leases:
                await self._look_again()
            else:
                return

    async def _load(self, member: Member) -> None:
        """Loads it once there is room, unless it is no longer wanted by then."""
        member.state = "waiting"
        if await self._make_room(member):
            has_turn = member.is_turn_due
            await member.load()
            if has_turn:
                member.turn.is_running = True
                self._spawn("background turn", self._see_turn_through(member))
        else:
            member.state = "unloaded"
        self._notify()

    async def _see_turn_through(self, member: Member) -> None:
        """Ends the turn of its background work. The time counts from the first answer, since prompts are read again."""
        try:
            assert member.app
            link = member.app.link
            answers, started = link.answers, time.monotonic()
            while member.state == "loaded" and member.works_in_background:
                if link.answers == answers:
                    started = time.monotonic()
                elif time.monotonic() >= started + member.turn.seconds:
                    return
                await self._look_again()
        finally:
            member.turn.end(time.monotonic())
            self._notify()

    async def _make_room(self, member: Member) -> bool:
        """Frees its share, or gives False if it is no longer wanted. Others give way only once that would be enough."""
        assert member.surveyed
        device, share = member.surveyed.device, member.surveyed.share
        unawaited_at = unclaimed_at = time.monotonic()  # the latest times that no client waited, and it had no claim
        told = False
        try:
            while member.is_wanted:
                now = time.monotonic()
                if not member.is_awaited:
                    unawaited_at = now
                if self._claimants.get(device) is not member:
                    unclaimed_at = now
                elif member.is_turn_due and now >= unclaimed_at + member.turn.claim_seconds:
                    member.turn.postpone(now)
                insists = member.is_turn_due or (member.is_awaited and now >= unawaited_at + PATIENCE_SECONDS)
                if self._may_claim(member, device):
                    others = self._holders(device)
                    lacking = share + sum(others.values()) - self._available[device]
                    if lacking <= 0:
                        return True
                    ready = [each for each in others if self._gives_way(each, member)]
                    if sum(others[each] for each in ready) >= lacking:
                        self._claimants[device] = member
                        await self._unload(ready[0], member)
                        continue
                    if insists:
                        self._claimants[device] = member
                        for each in others:
                            each.yielding |= lacking > 0 and each.is_busy
                            lacking -= others[each]
                if not insists:
                    self._release_claim(member, device)
                if not told:
                    told = True
                    message = f"{member.name} needs {format_size(share)}, and waits for other models to give way."
                    log.info("model_waiting", message=message, share_bytes=share)
                await self._look_again()
            return False
        finally:
            self._release_claim(member, device)

    def _on(self, device: str) -> list[Member]:
        return [each for each in self.members if each.surveyed and each.surveyed.device == device]

    def _holders(self, device: str) -> dict[Member, int]:
        """The models that hold the device's memory, with their shares. The first is the one to be unloaded first."""
        holders = [each for each in self._on(device) if each.holds_memory]
        holders.sort(key=lambda each: (not each.can_give_way, each.is_wanted, each.last_used))
        return {each: each.surveyed.share for each in holders if each.surveyed}

    def _may_claim(self, member: Member, device: str) -> bool:
        """Whether it may take memory. Background work lets clients go first, unless its turn is due."""
        if self._claimants.get(device, member) is not member:
            return False
        if member.is_awaited or member.is_turn_due:
            return True
        return not any(each.state == "waiting" and each.is_awaited for each in self._on(device))

    def _gives_way(self, holder: Member, wanted: Member) -> bool:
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
        quiet_seconds = wanted.turn.seconds if wanted.leases else QUIET_SECONDS
        return time.monotonic() >= holder.last_used + quiet_seconds

    def _release_claim(self, member: Member, device: str) -> None:
        if self._claimants.get(device) is member:
            del self._claimants[device]
            for each in self._on(device):
                each.yielding = False
            self._notify()

    async def _unload(self, holder: Member, wanted: Member) -> None:
        now, paused = time.monotonic(), len(holder.leases)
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
