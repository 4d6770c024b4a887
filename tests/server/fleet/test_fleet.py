"""Which models are in memory, with members whose loading takes no worker."""

import asyncio
import random
from types import SimpleNamespace

import pytest

from config.errors import StartupError
from config.settings import Settings
from server.errors import ApiError
from server.fleet import fleet as policy
from server.fleet.fleet import Fleet
from server.fleet.member import Member


class Quick(Member):
    fault = None

    async def load(self):
        self.state, self._closed = "loading", asyncio.Event()
        await asyncio.sleep(0)
        if self.fault:
            raise StartupError(self.fault)
        self.app = SimpleNamespace(link=SimpleNamespace(closes=self._closed.wait), failure=None)
        self.state, self.loads = "loaded", self.loads + 1

    async def unload(self):
        assert not self.busy
        self.state = "unloading"
        await asyncio.sleep(0)
        if self.app:
            self._closed.set()
        self.state, self.yielding = "unloaded", False


def make(*shares, **settings):
    surveyed = [SimpleNamespace(share=share, device="cpu") for share in shares]
    members = [Quick(Settings(model=f"m{place}", **settings), each, None) for place, each in enumerate(surveyed)]
    return Fleet(members, {"cpu": 10}, None), *members


async def use(fleet, *members):
    for member in members:
        await fleet.enter(member)
        fleet.leave(member)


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
    await fleet.enter(busy)
    waiting = await settled(use(fleet, large))
    await use(fleet, small, busy)
    assert not waiting.done() and loaded(fleet) == ["m0", "m1", "m3"]
    fleet.leave(busy)
    await waiting
    assert "m0" not in loaded(fleet)


@in_a_loop
async def test_a_model_that_is_always_busy_gives_way_in_the_end_and_comes_back(monkeypatch):
    monkeypatch.setattr(policy, "PATIENCE_SECONDS", 0)
    fleet, popular, other = make(6, 6)
    await fleet.enter(popular)
    waiting = await settled(use(fleet, other))
    later = await settled(use(fleet, popular))
    assert not later.done()
    fleet.leave(popular)
    await asyncio.gather(waiting, later)
    assert (popular.loads, other.loads) == (2, 1)


@in_a_loop
async def test_a_client_that_leaves_ends_the_wait_for_memory(monkeypatch):
    monkeypatch.setattr(policy, "PATIENCE_SECONDS", 0)
    fleet, popular, other = make(6, 6, max_waiting_requests=1)
    await fleet.enter(popular)
    waiting = await settled(use(fleet, other))
    with pytest.raises(ApiError, match="already wait"):
        await fleet.enter(other)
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
        await fleet.enter(broken)
    monkeypatch.setattr(policy, "RETRY_SECONDS", 0)
    await use(fleet, broken)
    assert (broken.failures, loaded(fleet)) == (1, ["m0"])


@in_a_loop
async def test_under_random_load_every_request_is_served_within_the_memory(monkeypatch):
    monkeypatch.setattr(policy, "PATIENCE_SECONDS", 0)
    (fleet, *members), rng = make(2, 3, 5, 7, 10), random.Random(0)

    async def client():
        for member in rng.choices(members, k=60):
            await fleet.enter(member)
            for _ in range(rng.randrange(6)):
                assert member.state == "loaded"
                assert sum(each.surveyed.share for each in members if each.holds_memory) <= 10
                await asyncio.sleep(0)
            fleet.leave(member)

    await asyncio.gather(*(client() for _ in range(8)))
    assert not any(member.failures for member in members)
