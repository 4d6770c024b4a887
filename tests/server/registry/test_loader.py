"""Which models are in memory, with models whose loading takes no worker."""

import asyncio
import random
from collections import Counter
from types import SimpleNamespace

import pytest

from config.errors import StartupError
from config.file_stamps import FilesChangedError, FileStamps
from config.settings import Settings
from server.errors import ApiError
from server.inference.api_caller import ApiCaller
from server.registry import loader as policy
from server.registry.loader import ModelLoader
from server.registry.registered_model import RegisteredModel


class Link:
    def __init__(self):
        self.answers, self.waiting, self.closed_because, self._closed = 0, Counter(), None, asyncio.Event()

    def close(self, reason):
        self.closed_because = self.closed_because or reason
        self._closed.set()

    async def closes(self):
        await self._closed.wait()
        return ApiError(503, self.closed_because)


class Load:
    failure, files_changed, worker = None, False, SimpleNamespace(pid=1, load_seconds=0)
    service = SimpleNamespace(max_model_len=1)

    def __init__(self, model):
        self.link, self._model = Link(), model

    async def start(self):
        pass

    async def suspend(self):
        assert not self._model.is_busy
        await asyncio.sleep(0)

    async def resume(self):
        await asyncio.sleep(0)
        if self._model.fault:
            raise StartupError(self._model.fault)

    async def close(self, hurry):
        await asyncio.sleep(0)
        assert self._model.fault or not self._model.admitted
        self.link.close("The server is shutting down.")


class Quick(RegisteredModel):
    fault = None

    async def _assemble(self):
        load = Load(self)
        await load.resume()
        return load


def make(*shares, **settings):
    plans = [SimpleNamespace(share=share, shares={"cpu": share}, files=FileStamps()) for share in shares]
    models = [Quick(Settings(model=f"m{place}", **settings), None, each) for place, each in enumerate(plans)]
    return ModelLoader(models, SimpleNamespace(available={"cpu": 10})), *models


async def enter(loader, model, is_stored_work=False):
    caller = ApiCaller("id", kind="batch" if is_stored_work else "client", arrived=policy.time.monotonic())
    await loader.enter(model, caller)
    return caller


async def use(loader, *models):
    for model in models:
        loader.leave(model, await enter(loader, model))


async def settled(work):
    task = asyncio.ensure_future(work)
    for _ in range(50):
        await asyncio.sleep(0)
    return task


def loaded(loader):
    return [model.name for model in loader.models if model.holds_memory]


def in_a_loop(test):
    def run(monkeypatch):
        asyncio.run(asyncio.wait_for(test(monkeypatch), 60))

    return run


@in_a_loop
async def test_the_idle_model_used_longest_ago_makes_room_and_no_more_than_needed(_):
    loader, a, b, c, d = make(3, 3, 3, 3)
    await use(loader, a, b, c, a, d)
    assert loaded(loader) == ["m0", "m2", "m3"]


@in_a_loop
async def test_a_model_on_two_devices_unloads_nothing_until_both_would_have_room(_):
    shares = [{"cuda:0": 6}, {"cpu": 6}, {"cpu": 2}, {"cuda:0": 9, "cpu": 5}]
    plans = [SimpleNamespace(share=sum(own.values()), shares=own, files=FileStamps()) for own in shares]
    models = [Quick(Settings(model=f"m{place}"), None, each) for place, each in enumerate(plans)]
    loader = ModelLoader(models, SimpleNamespace(available={"cuda:0": 10, "cpu": 10}))
    idle, busy, small, spread = models
    caller = await enter(loader, busy)
    await use(loader, idle, small)
    waiting = await settled(use(loader, spread))
    assert not waiting.done() and loaded(loader) == ["m0", "m1", "m2"]
    loader.leave(busy, caller)
    await use(loader, small)
    await waiting
    assert loaded(loader) == ["m2", "m3"]


@in_a_loop
async def test_a_request_waits_for_a_busy_model_and_unloads_nothing_in_vain(_):
    loader, busy, idle, large, small = make(6, 2, 6, 2)
    await use(loader, idle)
    caller = await enter(loader, busy)
    waiting = await settled(use(loader, large))
    await use(loader, small, busy)
    assert not waiting.done() and loaded(loader) == ["m0", "m1", "m3"]
    loader.leave(busy, caller)
    await waiting
    assert "m0" not in loaded(loader)


@in_a_loop
async def test_a_model_that_is_always_busy_gives_way_in_the_end_and_comes_back(monkeypatch):
    monkeypatch.setattr(policy, "PATIENCE_SECONDS", 0)
    loader, popular, other = make(6, 6)
    caller = await enter(loader, popular)
    waiting = await settled(use(loader, other))
    later = await settled(use(loader, popular))
    assert not later.done()
    loader.leave(popular, caller)
    await asyncio.gather(waiting, later)
    assert (popular.loads, other.loads) == (2, 1)


@in_a_loop
async def test_a_client_that_leaves_ends_the_wait_for_memory(monkeypatch):
    monkeypatch.setattr(policy, "PATIENCE_SECONDS", 0)
    loader, popular, other = make(6, 6, max_waiting_requests=1)
    await enter(loader, popular)
    waiting = await settled(use(loader, other))
    with pytest.raises(ApiError, match="already wait"):
        await enter(loader, other)
    later = await settled(use(loader, popular))
    waiting.cancel()
    await later
    assert (popular.loads, other.state) == (1, "unloaded")


@in_a_loop
async def test_a_failure_reaches_all_who_waited_frees_the_share_and_is_tried_again_later(monkeypatch):
    loader, broken, other = make(6, 6)
    broken.fault = "Its file is gone."
    outcomes = await asyncio.gather(*(use(loader, each) for each in (broken, broken, other)), return_exceptions=True)
    assert [each and (each.status, each.code) for each in outcomes] == [(503, "model_failed")] * 2 + [None]
    broken.fault = None
    with pytest.raises(ApiError, match="Its file is gone"):
        await enter(loader, broken)
    monkeypatch.setattr(policy, "RETRY_SECONDS", 0)
    await use(loader, broken)
    assert (broken.failures, loaded(loader)) == (1, ["m0"])


@in_a_loop
async def test_under_random_load_every_request_is_served_within_the_memory(monkeypatch):
    monkeypatch.setattr(policy, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr("server.registry.registered_model.LEAST_TURN_SECONDS", 0.001)
    monkeypatch.setattr(policy, "QUIET_SECONDS", 0)
    monkeypatch.setattr("server.registry.registered_model.LINGER_SECONDS", 0)
    monkeypatch.setattr(policy, "LOOK_SECONDS", 0)
    (loader, *models), rng = make(2, 3, 5, 7, 10), random.Random(0)

    async def client():
        for model in rng.choices(models, k=60):
            caller = await enter(loader, model, is_stored_work=rng.random() < 0.3)
            for _ in range(rng.randrange(6)):
                while caller.is_stored_work and model.state != "loaded":
                    await asyncio.sleep(0)
                assert model.state == "loaded"
                assert sum(each.planned.share for each in models if each.holds_memory) <= 10
                await asyncio.sleep(0)
            loader.leave(model, caller)

    await asyncio.gather(*(client() for _ in range(8)))
    assert not any(model.failures for model in models)


class Clock:
    """Stands in for the loader's, and moves only when it is told to."""

    def __init__(self, monkeypatch):
        self.now = 1000.0
        monkeypatch.setattr(policy, "LOOK_SECONDS", 0)
        for module in ("loader", "registered_model"):
            monkeypatch.setattr(f"server.registry.{module}.time", SimpleNamespace(monotonic=lambda: self.now))

    async def passes(self, seconds):
        await settled(asyncio.sleep(0))
        self.now += seconds
        await settled(asyncio.sleep(0))


@in_a_loop
async def test_an_unread_reply_gives_way_and_has_its_model_back_only_if_it_needs_more_tokens(monkeypatch):
    clock, (loader, unread, other) = Clock(monkeypatch), make(6, 6)
    caller = await enter(loader, unread)
    load, waiting = unread.loaded, await settled(use(loader, other))
    assert not waiting.done()
    caller.is_blocked = True
    await clock.passes(0)
    assert waiting.done() and loaded(loader) == ["m1"]

    load.link.waiting["key"] = 1
    await clock.passes(1000)
    load.link.waiting.clear()
    caller.is_blocked = False
    await clock.passes(1000)
    assert loaded(loader) == ["m1"]

    load.link.waiting["key"] = 1
    await clock.passes(0)
    assert loaded(loader) == ["m0"] and unread.loaded is load and not load.link.closed_because


@in_a_loop
async def test_a_model_that_gave_way_is_forgotten_when_its_last_request_ends(monkeypatch):
    clock, (loader, first, other) = Clock(monkeypatch), make(6, 6)
    caller = await enter(loader, first, is_stored_work=True)
    await use(loader, other)
    assert first.loaded and not first.holds_memory
    loader.leave(first, caller)
    await clock.passes(0)
    assert (first.loaded, first.loads) == (None, 1)
    await use(loader, first)


@in_a_loop
async def test_paused_requests_are_told_why_their_model_cannot_be_loaded_again(monkeypatch):
    clock, (loader, first, other) = Clock(monkeypatch), make(6, 6)
    await enter(loader, first, is_stored_work=True)
    await use(loader, other)
    link, first.fault = first.loaded.link, "No memory."
    await clock.passes(15)
    assert (first.state, link.closed_because) == ("failed", "The model 'm0' cannot be served. No memory.")


@in_a_loop
async def test_a_model_whose_files_changed_while_it_gave_way_is_loaded_afresh_for_the_next_client(monkeypatch):
    loader, first, other = make(6, 6)
    caller = await enter(loader, first, is_stored_work=True)
    await use(loader, other)
    old = first.loaded

    async def resume():
        loader.leave(first, caller)
        old.link.close("The files have changed.")
        raise FilesChangedError([])

    monkeypatch.setattr(old, "resume", resume)
    await use(loader, first)
    assert first.loaded is not old and (first.loads, first.failures) == (2, 0)


@in_a_loop
async def test_background_work_gives_way_at_once_and_returns_only_when_the_client_has_gone_quiet(monkeypatch):
    clock, (loader, batch, chat) = Clock(monkeypatch), make(6, 6)
    await use(loader, chat)
    line = await settled(enter(loader, batch, is_stored_work=True))
    await clock.passes(2)
    assert not line.done()
    await clock.passes(1)
    assert line.done()
    for _ in range(3):
        await use(loader, chat)
        await clock.passes(14)
        assert loaded(loader) == ["m1"]
    await clock.passes(1)
    assert loaded(loader) == ["m0"] and (batch.loads, chat.loads) == (2, 2)


@in_a_loop
async def test_beside_a_steady_client_background_work_gets_a_turn_that_counts_from_its_first_answer(monkeypatch):
    clock, (loader, batch, chat) = Clock(monkeypatch), make(6, 6)
    await enter(loader, batch, is_stored_work=True)
    caller = await enter(loader, chat)
    for turns in (1, 2):
        await clock.passes(59)
        await use(loader, chat)
        await clock.passes(1)
        held_back = await settled(enter(loader, chat))
        loader.leave(chat, caller)
        await clock.passes(100)
        batch.loaded.link.answers += 1
        await clock.passes(14)
        assert loaded(loader) == ["m0"] and not held_back.done() and batch.loads == 1 + turns
        await clock.passes(1)
        caller = await held_back


@in_a_loop
async def test_a_turn_ends_with_the_work(monkeypatch):
    clock, (loader, batch, chat) = Clock(monkeypatch), make(6, 6)
    caller, line = await enter(loader, chat), await settled(enter(loader, batch, is_stored_work=True))
    await clock.passes(60)
    loader.leave(chat, caller)
    loader.leave(batch, await line)
    waiting = await settled(use(loader, chat))
    await clock.passes(1)
    assert waiting.done()


@in_a_loop
async def test_background_work_holds_clients_back_only_briefly_behind_a_long_reply_and_longer_each_time(monkeypatch):
    clock, (loader, batch, chat) = Clock(monkeypatch), make(6, 6)
    await enter(loader, chat)
    await settled(enter(loader, batch, is_stored_work=True))
    for seconds in (15, 30):
        await clock.passes(4 * seconds - 1)
        await use(loader, chat)
        await clock.passes(1)
        held_back = await settled(use(loader, chat))
        await clock.passes(seconds - 1)
        assert not held_back.done()
        await clock.passes(1)
        assert held_back.done()
    assert (batch.loads, chat.loads) == (0, 1)


@in_a_loop
async def test_two_batches_take_long_turns_even_if_one_pauses_between_its_lines(monkeypatch):
    clock, (loader, first, second) = Clock(monkeypatch), make(6, 6)
    line = await enter(loader, first, is_stored_work=True)
    await settled(enter(loader, second, is_stored_work=True))
    await clock.passes(59)
    loader.leave(first, line)
    await clock.passes(0.5)
    await enter(loader, first, is_stored_work=True)
    assert second.loads == 0
    await clock.passes(0.5)
    second.loaded.link.answers += 1
    await clock.passes(59)
    assert loaded(loader) == ["m1"]
    await clock.passes(1)
    assert loaded(loader) == ["m0"]


@in_a_loop
async def test_background_work_takes_no_place_in_the_queue_and_lets_waiting_clients_go_first(monkeypatch):
    clock, (loader, busy, batch, chat) = Clock(monkeypatch), make(6, 6, 6, max_waiting_requests=1)
    caller = await enter(loader, busy)
    lines = [await settled(enter(loader, each, is_stored_work=True)) for each in (batch, batch, chat)]
    client = await settled(enter(loader, chat))
    loader.leave(busy, caller)
    await clock.passes(0)
    assert client.result() and [line.done() for line in lines] == [False, False, True] and batch.loads == 0
