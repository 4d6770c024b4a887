"""Which models are in memory, with members whose loading takes no worker."""

import asyncio
import random
from collections import Counter
from types import SimpleNamespace

import pytest

from config.errors import StartupError
from config.file_stamps import FilesChangedError, FileStamps
from config.settings import Settings
from server.errors import ApiError
from server.fleet import fleet as policy
from server.fleet.fleet import Fleet
from server.fleet.lease import Lease
from server.fleet.member import Member


class Link:
    def __init__(self):
        self.answers, self.waiting, self.closed_because, self._closed = 0, Counter(), None, asyncio.Event()

    def close(self, reason):
        self.closed_because = self.closed_because or reason
        self._closed.set()

    async def closes(self):
        await self._closed.wait()
        return ApiError(503, self.closed_because)

    async def blocks_written(self):
        await asyncio.sleep(0)


class App:
    failure, files_changed, worker = None, False, SimpleNamespace(pid=1, load_seconds=0)

    def __init__(self, member):
        self.link, self._member = Link(), member

    async def suspend(self):
        assert not self._member.is_busy
        await asyncio.sleep(0)

    async def resume(self):
        await asyncio.sleep(0)
        if self._member.fault:
            raise StartupError(self._member.fault)

    async def drain(self, hurry):
        assert self._member.fault or not self._member.leases
        self.link.close("The server is shutting down.")


class Quick(Member):
    fault = None

    async def _assemble(self, _):
        app = App(self)
        await app.resume()
        self.app, self._service = app, SimpleNamespace(link=app.link, max_model_len=1, close=lambda: None)


def make(*shares, **settings):
    surveyed = [SimpleNamespace(share=share, device="cpu", settings=None, files=FileStamps()) for share in shares]
    members = [Quick(Settings(model=f"m{place}", **settings), each, None) for place, each in enumerate(surveyed)]
    return Fleet(members, {"cpu": 10}, None), *members


async def enter(fleet, member, in_background=False):
    await fleet.enter(member, lease := Lease(in_background, arrived=policy.time.monotonic()))
    return lease


async def use(fleet, *members):
    for member in members:
        fleet.leave(member, await enter(fleet, member))


async def settled(work):
    task = asyncio.ensure_future(work)
    for _ in range(50):
        await asyncio.sleep(0)
    return task


def loaded(fleet):
    return [member.name for member in fleet.members if member.holds_memory]


def in_a_loop(test):
    def run(monkeypatch):
        asyncio.run(asyncio.wait_for(test(monkeypatch), 60))

    return run


@in_a_loop
async def test_the_idle_model_used_longest_ago_makes_room_and_no_more_than_needed(_):
    fleet, a, b, c, d = make(3, 3, 3, 3)
    await use(fleet, a, b, c, a, d)
    assert loaded(fleet) == ["m0", "m2", "m3"]


@in_a_loop
async def test_a_request_waits_for_a_busy_model_and_unloads_nothing_in_vain(_):
    fleet, busy, idle, large, small = make(6, 2, 6, 2)
    await use(fleet, idle)
    lease = await enter(fleet, busy)
    waiting = await settled(use(fleet, large))
    await use(fleet, small, busy)
    assert not waiting.done() and loaded(fleet) == ["m0", "m1", "m3"]
    fleet.leave(busy, lease)
    await waiting
    assert "m0" not in loaded(fleet)


@in_a_loop
async def test_a_model_that_is_always_busy_gives_way_in_the_end_and_comes_back(monkeypatch):
    monkeypatch.setattr(policy, "PATIENCE_SECONDS", 0)
    fleet, popular, other = make(6, 6)
    lease = await enter(fleet, popular)
    waiting = await settled(use(fleet, other))
    later = await settled(use(fleet, popular))
    assert not later.done()
    fleet.leave(popular, lease)
    await asyncio.gather(waiting, later)
    assert (popular.loads, other.loads) == (2, 1)


@in_a_loop
async def test_a_client_that_leaves_ends_the_wait_for_memory(monkeypatch):
    monkeypatch.setattr(policy, "PATIENCE_SECONDS", 0)
    fleet, popular, other = make(6, 6, max_waiting_requests=1)
    await enter(fleet, popular)
    waiting = await settled(use(fleet, other))
    with pytest.raises(ApiError, match="already wait"):
        await enter(fleet, other)
    later = await settled(use(fleet, popular))
    waiting.cancel()
    await later
    assert (popular.loads, other.state) == (1, "unloaded")


@in_a_loop
async def test_a_failure_reaches_all_who_waited_frees_the_share_and_is_tried_again_later(monkeypatch):
    fleet, broken, other = make(6, 6)
    broken.fault = "Its file is gone."
    outcomes = await asyncio.gather(*(use(fleet, each) for each in (broken, broken, other)), return_exceptions=True)
    assert [each and (each.status, each.code) for each in outcomes] == [(503, "model_failed")] * 2 + [None]
    broken.fault = None
    with pytest.raises(ApiError, match="Its file is gone"):
        await enter(fleet, broken)
    monkeypatch.setattr(policy, "RETRY_SECONDS", 0)
    await use(fleet, broken)
    assert (broken.failures, loaded(fleet)) == (1, ["m0"])


@in_a_loop
async def test_under_random_load_every_request_is_served_within_the_memory(monkeypatch):
    monkeypatch.setattr(policy, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr("server.fleet.background_turn.LEAST_SECONDS", 0.001)
    monkeypatch.setattr(policy, "QUIET_SECONDS", 0)
    monkeypatch.setattr("server.fleet.member.LINGER_SECONDS", 0)
    monkeypatch.setattr(policy, "LOOK_SECONDS", 0)
    (fleet, *members), rng = make(2, 3, 5, 7, 10), random.Random(0)

    async def client():
        for member in rng.choices(members, k=60):
            lease = await enter(fleet, member, in_background=rng.random() < 0.3)
            for _ in range(rng.randrange(6)):
                while lease.in_background and member.state != "loaded":
                    await asyncio.sleep(0)
                assert member.state == "loaded"
                assert sum(each.surveyed.share for each in members if each.holds_memory) <= 10
                await asyncio.sleep(0)
            fleet.leave(member, lease)

    await asyncio.gather(*(client() for _ in range(8)))
    assert not any(member.failures for member in members)


class Clock:
    """Stands in for the fleet's, and moves only when it is told to."""

    def __init__(self, monkeypatch):
        self.now = 1000.0
        monkeypatch.setattr(policy, "LOOK_SECONDS", 0)
        for module in ("fleet", "member"):
            monkeypatch.setattr(f"server.fleet.{module}.time", SimpleNamespace(monotonic=lambda: self.now))

    async def passes(self, seconds):
        await settled(asyncio.sleep(0))
        self.now += seconds
        await settled(asyncio.sleep(0))


@in_a_loop
async def test_an_unread_reply_gives_way_and_has_its_model_back_only_if_it_needs_more_tokens(monkeypatch):
    clock, (fleet, unread, other) = Clock(monkeypatch), make(6, 6)
    lease, socket_has_room = await enter(fleet, unread), asyncio.Event()
    app, waiting = unread.app, await settled(use(fleet, other))
    assert not waiting.done()
    sending = await settled(lease.watching(lambda _: socket_has_room.wait())({}))
    assert waiting.done() and loaded(fleet) == ["m1"]

    app.link.waiting["key"] = 1
    await clock.passes(1000)
    app.link.waiting.clear()
    socket_has_room.set()
    await sending
    await clock.passes(1000)
    assert loaded(fleet) == ["m1"]

    app.link.waiting["key"] = 1
    await clock.passes(0)
    assert loaded(fleet) == ["m0"] and unread.app is app and not app.link.closed_because


@in_a_loop
async def test_a_model_that_gave_way_is_forgotten_when_its_last_request_ends(monkeypatch):
    clock, (fleet, first, other) = Clock(monkeypatch), make(6, 6)
    lease = await enter(fleet, first, in_background=True)
    await use(fleet, other)
    assert first.app and not first.holds_memory
    fleet.leave(first, lease)
    await clock.passes(0)
    assert (first.app, first.loads) == (None, 1)
    await use(fleet, first)


@in_a_loop
async def test_paused_requests_are_told_why_their_model_cannot_be_loaded_again(monkeypatch):
    clock, (fleet, first, other) = Clock(monkeypatch), make(6, 6)
    await enter(fleet, first, in_background=True)
    await use(fleet, other)
    link, first.fault = first.app.link, "No memory."
    await clock.passes(15)
    assert (first.state, link.closed_because) == ("failed", "The model 'm0' cannot be served. No memory.")


@in_a_loop
async def test_a_model_whose_files_changed_while_it_gave_way_is_loaded_afresh_for_the_next_client(monkeypatch):
    fleet, first, other = make(6, 6)
    lease = await enter(fleet, first, in_background=True)
    await use(fleet, other)
    old = first.app

    async def resume():
        fleet.leave(first, lease)
        old.link.close("The files have changed.")
        raise FilesChangedError([])

    monkeypatch.setattr(old, "resume", resume)
    await use(fleet, first)
    assert first.app is not old and (first.loads, first.failures) == (2, 0)


@in_a_loop
async def test_background_work_gives_way_at_once_and_returns_only_when_the_client_has_gone_quiet(monkeypatch):
    clock, (fleet, batch, chat) = Clock(monkeypatch), make(6, 6)
    await use(fleet, chat)
    line = await settled(enter(fleet, batch, in_background=True))
    await clock.passes(2)
    assert not line.done()
    await clock.passes(1)
    assert line.done()
    for _ in range(3):
        await use(fleet, chat)
        await clock.passes(14)
        assert loaded(fleet) == ["m1"]
    await clock.passes(1)
    assert loaded(fleet) == ["m0"] and (batch.loads, chat.loads) == (2, 2)


@in_a_loop
async def test_beside_a_steady_client_background_work_gets_a_turn_that_counts_from_its_first_answer(monkeypatch):
    clock, (fleet, batch, chat) = Clock(monkeypatch), make(6, 6)
    await enter(fleet, batch, in_background=True)
    lease = await enter(fleet, chat)
    for turns in (1, 2):
        await clock.passes(59)
        await use(fleet, chat)
        await clock.passes(1)
        held_back = await settled(enter(fleet, chat))
        fleet.leave(chat, lease)
        await clock.passes(100)
        batch.app.link.answers += 1
        await clock.passes(14)
        assert loaded(fleet) == ["m0"] and not held_back.done() and batch.loads == 1 + turns
        await clock.passes(1)
        lease = await held_back


@in_a_loop
async def test_a_turn_ends_with_the_work(monkeypatch):
    clock, (fleet, batch, chat) = Clock(monkeypatch), make(6, 6)
    lease, line = await enter(fleet, chat), await settled(enter(fleet, batch, in_background=True))
    await clock.passes(60)
    fleet.leave(chat, lease)
    fleet.leave(batch, await line)
    waiting = await settled(use(fleet, chat))
    await clock.passes(1)
    assert waiting.done()


@in_a_loop
async def test_background_work_holds_clients_back_only_briefly_behind_a_long_reply_and_longer_each_time(monkeypatch):
    clock, (fleet, batch, chat) = Clock(monkeypatch), make(6, 6)
    await enter(fleet, chat)
    await settled(enter(fleet, batch, in_background=True))
    for seconds in (15, 30):
        await clock.passes(4 * seconds - 1)
        await use(fleet, chat)
        await clock.passes(1)
        held_back = await settled(use(fleet, chat))
        await clock.passes(seconds - 1)
        assert not held_back.done()
        await clock.passes(1)
        assert held_back.done()
    assert (batch.loads, chat.loads) == (0, 1)


@in_a_loop
async def test_two_batches_take_long_turns_even_if_one_pauses_between_its_lines(monkeypatch):
    clock, (fleet, first, second) = Clock(monkeypatch), make(6, 6)
    line = await enter(fleet, first, in_background=True)
    await settled(enter(fleet, second, in_background=True))
    await clock.passes(59)
    fleet.leave(first, line)
    await clock.passes(0.5)
    await enter(fleet, first, in_background=True)
    assert second.loads == 0
    await clock.passes(0.5)
    second.app.link.answers += 1
    await clock.passes(59)
    assert loaded(fleet) == ["m1"]
    await clock.passes(1)
    assert loaded(fleet) == ["m0"]


@in_a_loop
async def test_background_work_takes_no_place_in_the_queue_and_lets_waiting_clients_go_first(monkeypatch):
    clock, (fleet, busy, batch, chat) = Clock(monkeypatch), make(6, 6, 6, max_waiting_requests=1)
    lease = await enter(fleet, busy)
    lines = [await settled(enter(fleet, each, in_background=True)) for each in (batch, batch, chat)]
    client = await settled(enter(fleet, chat))
    fleet.leave(busy, lease)
    await clock.passes(0)
    assert client.result() and [line.done() for line in lines] == [False, False, True] and batch.loads == 0
