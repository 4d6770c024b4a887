"""Which requests go on after a replica's loss, and which are given up."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest
from ray.exceptions import RayError
from ray.serve.exceptions import BackPressureError

from server.api.completions.body import CompletionBody
from server.api.completions.routes import COMPLETIONS
from server.errors import ApiError
from server.inference.api_caller import ApiCaller
from server.inference.journal import Page
from server.replicas import failover
from server.replicas.answering import Answerer
from server.replicas.exchange import Piece, RelayedRequest
from server.replicas.failover import Failover
from tests.server.replicas.doomed import handle_to

PAGE = Page(None, b"")


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(failover, "RETRY_SECONDS", 0)


def outcomes(answer, *names, patience=60):
    """For each request of those sent together, its events or its error's code."""

    async def outcome(sender, name):
        caller = ApiCaller(name)
        request = RelayedRequest.of(COMPLETIONS, CompletionBody.model_validate({"prompt": "a"}), caller)
        try:
            return [event async for piece in sender.pieces(request, None, caller) for event in piece.events]
        except ApiError as error:
            return error.code

    async def run():
        sender = Failover(handle_to(answer), patience)
        async with asyncio.timeout(60):
            return await asyncio.gather(*(outcome(sender, name) for name in names))

    return asyncio.run(run())


@pytest.mark.parametrize("place", range(4))
@pytest.mark.parametrize(("gets_further", "most_deaths"), [(False, 3), (True, 5)])
def test_a_request_that_kills_every_replica_is_given_up(place, gets_further, most_deaths):
    deaths = 0

    async def one_replica_after_another(request):
        nonlocal deaths
        born = deaths
        yield Piece("replica")
        if request.request_id == "fatal":
            if gets_further:
                yield Piece("replica", True, page=PAGE)
            await asyncio.sleep(0)
            deaths += 1
            raise RayError
        for number in range(request.progress.events, 30):
            await asyncio.sleep(0)
            if deaths != born:
                raise RayError
            yield Piece("replica", True, [number], page=PAGE)
        yield Piece("replica", True, log={})

    names = ["a", "b", "c"]
    names.insert(place, "fatal")
    found = outcomes(one_replica_after_another, *names)
    assert found.pop(place) == "replica_crashed" and deaths == most_deaths
    if not gets_further:
        assert found == [list(range(30))] * 3


def test_requests_on_trial_do_not_each_wait_anew_for_a_replica_that_never_comes():
    waits = []

    async def two_replicas_and_then_none(request):
        if request.progress.lost_replicas == 2:
            await asyncio.sleep(0.01)
            waits.append(request.request_id)
            await asyncio.Event().wait()
        yield Piece("replica")
        raise RayError

    assert outcomes(two_replicas_and_then_none, *"abcdef", patience=0.2) == ["no_replica"] * 6
    assert len(waits) <= 1


def test_a_request_that_no_replica_lives_to_take_is_sent_three_times():
    sent = []

    async def dying(request):
        sent.append(request)
        raise RayError
        yield

    assert outcomes(dying, "a") == ["replica_lost"] and len(sent) == 3


def test_rays_full_queue_refuses_a_new_request_and_only_delays_one_that_is_carried_on():
    refusals = [BackPressureError(1, 1)] * 5

    async def crowded(request):
        if request.request_id == "new":
            raise BackPressureError(1, 1)
        if request.progress.lost_replicas and refusals:
            raise refusals.pop()
        yield Piece("replica")
        if not request.progress.lost_replicas:
            raise RayError
        yield Piece("replica", True, ["done"], log={})

    assert outcomes(crowded, "new", "old") == ["queue_full", ["done"]]


@pytest.mark.parametrize(("failure", "code"), [("No worker starts.", "worker_lost"), (None, "stages_unavailable")])
def test_a_replica_that_can_serve_no_more_leaves_its_requests_to_another(failure, code):
    @contextlib.asynccontextmanager
    async def respond(*_):
        models.failure = failure
        raise ApiError(503, "It cannot go on.", code=code)
        yield

    async def sound():
        yield Piece("sound")
        yield Piece("sound", True, ["done"], log={})

    models = SimpleNamespace(failure=None, respond=respond)
    broken = Answerer(models, "broken", "node")
    chosen = [broken.answer] * 6 + [lambda _: sound()]
    assert outcomes(lambda request: chosen.pop(0)(request), "a") == [["done"]]
    assert broken.failure
