"""The link and the supervisor over real sockets, with the test playing workers that cost nothing to start."""

import asyncio
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from structlog.testing import capture_logs

from config.errors import StartupError
from config.file_stamps import FileStamps
from engine.messages import (
    Abort,
    Caller,
    Embed,
    Embedded,
    Output,
    Start,
    Submit,
)
from server.errors import ApiError
from server.worker import supervisor
from server.worker.link import WorkerLink
from tests.server.scripted import STATS
from tests.server.worker.played_workers import READY, Request, Worker, settle, until


@pytest.fixture
def supervised(monkeypatch, tmp_path):
    """Runs a coroutine function with a link, its supervisor and a way to kill the worker. Gives the log's events."""
    monkeypatch.setattr(supervisor, "WorkerProcess", Worker)
    monkeypatch.setattr(supervisor, "_RETRY_SECONDS", 0)

    async def run(test, stall_timeout, settings):
        link = WorkerLink(worker := Worker(), READY)
        boss = supervisor.Supervisor(link, worker, Start(settings), stall_timeout, FileStamps.of(tmp_path))

        async def kill():
            restarts = link.restarts
            boss.worker.kill()
            await until(lambda: link.restarts > restarts or boss.failure)
            await settle()

        task = asyncio.create_task(boss.run(await link.connect()))
        try:
            await test(link, boss, kill)
        finally:
            link.close("The test is over.")
            task.cancel()
            await settle()

    def supervised(test, stall_timeout=600, **settings):
        with capture_logs() as events:
            asyncio.run(asyncio.wait_for(run(test, stall_timeout, settings), 120))
        return [event["event"] for event in events]

    return supervised


def test_only_unfinished_choices_and_embeddings_are_sent_again(supervised):
    async def test(link, boss, kill):
        request = Request(link, [5], n=4)
        vectors = asyncio.create_task(link.embed([[7]], 0, Caller()))
        firsts = [
            Output(0, 0, [10], cached_tokens=0),
            Output(0, 1, [11], "stop"),
            Output(0, 2, [12]),
            Output(0, 3, [13]),
        ]
        boss.worker.say([*firsts, Output(0, 3, [14])])
        await until(lambda: request.outputs)
        link.abort(request.id, 2)
        await kill()
        last, embed = boss.worker.heard()  # the prompt goes once, however many choices there are
        assert (last.prompt, last.resumed) == ([5], {0: [10], 3: [13, 14]})
        assert (last.sampling.prompt_logprobs, type(embed)) == (None, Embed)
        boss.worker.say([Output(last.request, 3, [15], cached_tokens=16)], embedded=[Embedded(embed.request, b"ok")])
        assert await vectors == b"ok"
        assert request.outputs[-1] == Output(request.id, 3, [15])

    assert supervised(test) == ["worker_died", "worker_restarted"]


def test_between_workers_health_is_down_new_requests_wait_and_counters_carry_on(supervised, monkeypatch):
    async def test(link, boss, kill):
        request = Request(link, [5])
        boss.worker.say([Output(0, 0, [10])], replace(STATS, running=1, used_blocks=3, preemptions=2))
        await until(lambda: request.outputs)
        reset, first = asyncio.create_task(link.reset_cache()), boss.worker
        await settle()
        monkeypatch.setattr(Worker, "loads", False)
        first.kill()
        await until(lambda: boss.worker is not first)
        link.check_open()
        Request(link, [6])
        assert (link.healthy, await reset, await link.block_map(), link.waiting.total()) == (False, 0, b"", 2)
        assert link.stats == replace(STATS, waiting=2, preemptions=2)
        boss.worker._killed.set()
        await until(lambda: link.healthy)
        await settle()
        assert [submit.prompt for submit in boss.worker.heard()] == [[5], [6]]
        assert (link.stats.running, link.stats.waiting) == (0, 2)
        boss.worker.say([], replace(STATS, preemptions=1))
        await until(lambda: link.stats.preemptions == 3)

    supervised(test)


async def serve(worker, running, slots, kills=lambda _: False):
    """One step, which gives a token to the first few requests. False if one of those kills the worker."""
    for message in worker.heard():
        if isinstance(message, Abort):
            running.pop(message.request, None)
        else:
            running[message.request] = message
    in_slots = list(running.values())[:slots]
    if any(map(kills, in_slots)):
        return False
    worker.say([Output(submit.request, 0, [9]) for submit in in_slots])
    await settle()
    return True


@pytest.mark.parametrize(("kills", "steps"), [(5, 0), (9, 1), (14, 1)])
def test_random_kills_convict_none_of_200_requests(supervised, kills, steps):
    async def test(link, boss, kill):
        requests = [Request(link, [place]) for place in range(200)]
        for _ in range(kills):
            running = {}
            for _ in range(steps):
                await serve(boss.worker, running, slots=8)
            await kill()
        assert not any(request.error for request in requests)
        running = {}
        while pending := [request for request in requests if request.id in link._flights]:
            await serve(boss.worker, running, slots=8)
            for request in pending:
                if len(request.outputs) > kills * steps:
                    request.fail(None)

    supervised(test)


def test_one_keys_suspects_hold_up_no_other_key(supervised):
    async def test(link, boss, kill):
        flood = [Request(link, [place], tenant="a") for place in range(50)]
        other = Request(link, [50], tenant="b")
        await kill()
        await kill()
        late, running = Request(link, [51], tenant="c"), {}
        for _ in range(2):
            await serve(boss.worker, running, slots=8)
        assert late.outputs and other.outputs
        assert sum(bool(request.outputs) for request in flood) == 1

    supervised(test)


@pytest.mark.parametrize(("was_killed", "tokens_a_life", "most_deaths"), [(False, 0, 3), (True, 0, 6), (False, 1, 13)])
def test_only_the_request_that_keeps_killing_workers_fails(
    supervised, monkeypatch, was_killed, tokens_a_life, most_deaths
):
    async def test(link, boss, kill):
        requests = [Request(link, [place]) for place in range(30)]
        poison = requests.pop(20)
        while not poison.error:
            running, fatal = {}, len(poison.outputs) + tokens_a_life
            while await serve(
                boss.worker, running, 30, lambda s, n=fatal: s.prompt == [20] and len(poison.outputs) >= n
            ):
                for request in requests:
                    if len(request.outputs) >= 300:
                        request.fail(None)
            await kill()
        assert (poison.error.code, link.restarts) == ("worker_crashed", most_deaths)
        assert not any(request.error for request in requests)

    monkeypatch.setattr(Worker, "was_killed", was_killed)
    supervised(test)


@pytest.mark.parametrize(("was_killed", "deaths"), [(False, 3), (True, 12)])
def test_workers_that_keep_dying_with_no_request_end_the_server(supervised, monkeypatch, was_killed, deaths):
    async def test(link, boss, kill):
        while not boss.failure:
            await kill()
        with pytest.raises(ApiError, match="could not be replaced"):
            link.check_open()

    monkeypatch.setattr(Worker, "was_killed", was_killed)
    assert supervised(test).count("worker_died") == deaths


def test_an_idle_worker_never_stalls_and_successors_that_hang_while_loading_are_given_up(supervised, monkeypatch):
    async def test(link, boss, kill):
        await asyncio.sleep(0.2)
        assert link.healthy
        request = Request(link, [5])
        await until(lambda: request.error)
        assert (request.error.status, "had not loaded" in boss.failure) == (503, True)

    monkeypatch.setattr(Worker, "loads", False)
    monkeypatch.setattr(supervisor, "_IMPORT_SECONDS", 0)
    assert supervised(test, 0.05) == ["worker_stalled", *["worker_start_failed"] * 3, "worker_abandoned"]


def test_little_is_written_to_a_worker_that_does_not_read(supervised):
    async def test(link, boss, kill):
        for _ in range(300):
            Request(link, [1000] * 10_000).fail(None)
            await settle()
        Request(link, [5])
        heard = []
        while not any(isinstance(message, Submit) and message.prompt == [5] for message in heard):
            heard += boss.worker.heard()
            await settle()
        assert len(heard) < 100

    supervised(test)


@pytest.mark.parametrize("when", ["before the death", "while the successor loads", "and the successor fails"])
def test_no_request_goes_on_with_files_that_have_changed(supervised, monkeypatch, tmp_path, when):
    def load(_):
        (tmp_path / "model.safetensors").touch()
        if when == "and the successor fails":
            raise StartupError("The weights are cut short.")
        return READY

    async def test(link, boss, _):
        request = Request(link, [5])
        if when == "before the death":
            load(None)
        else:
            monkeypatch.setattr(Worker, "wait_until_ready", load)
        boss.worker.kill()
        await until(lambda: request.error or link.restarts)
        assert (request.error.status, request.error.code, boss.failure) == (503, "model_files_changed", None)

    assert supervised(test) == ["worker_died", "model_files_changed"]


def test_a_successor_that_cannot_run_the_first_workers_tower_is_not_used(supervised, monkeypatch):
    answers = iter([replace(READY, tower_failure="it ran out of memory"), READY])
    monkeypatch.setattr(Worker, "wait_until_ready", lambda _: next(answers))

    async def test(link, boss, kill):
        await kill()

    assert supervised(test) == ["worker_died", "worker_start_failed", "worker_restarted"]


def test_while_a_cluster_has_no_room_requests_wait_for_stall_timeout_and_the_server_never_gives_up(
    supervised, monkeypatch
):
    monkeypatch.setattr(supervisor, "_CLUSTER_RETRY_SECONDS", 0)
    now = [0.0]
    monkeypatch.setattr(supervisor, "time", SimpleNamespace(monotonic=lambda: now[0]))
    attempts = []

    def has_no_room(worker):
        attempts.append(worker)
        raise StartupError("The Ray cluster has no room.")

    async def test(link, boss, kill):
        request = Request(link, [5])
        with monkeypatch.context() as patch:
            patch.setattr(Worker, "wait_until_ready", has_no_room)
            boss.worker.kill()
            await until(lambda: len(attempts) > 20)
            assert request.error is None
            now[0] = 600
            await until(lambda: request.error)
            assert (request.error.status, request.error.code) == (503, "stages_unavailable")
        await until(lambda: link.healthy)
        assert boss.failure is None

    assert "stages_unavailable" in supervised(test, ray_address="auto")


@pytest.mark.parametrize(("maps_weights", "ray", "seconds"), [(False, None, 70), (True, None, 470), (False, "a", 530)])
def test_a_successor_gets_longer_only_where_it_may_have_to_pack_or_download(maps_weights, ray, seconds):
    link = SimpleNamespace(ready=replace(READY, maps_weights=maps_weights))
    boss = supervisor.Supervisor(link, Worker, Start({"ray_address": ray}), 60, SimpleNamespace(bytes=10**10))
    assert boss.load_timeout == seconds
