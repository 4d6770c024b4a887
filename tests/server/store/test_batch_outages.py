"""Stored work while its model is unavailable."""

import asyncio
import json
import time
from functools import partial

import pytest
from structlog.testing import capture_logs

from server.errors import ApiError
from server.jobs.outages import RetriedRequest
from tests.server.store.batch_server import batch_server
from tests.server.store.killed_runner import responding


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr("server.jobs.outages.FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr("server.jobs.outages.LONGEST_PAUSE_SECONDS", 0.004)


class Models:
    """Answers lines. The model `down` refuses until it is `back`. A body may name an error of its own."""

    def __init__(self, status=503):
        self.status, self.back, self.refusals = status, False, 0

    async def __call__(self, body, _caller):
        if "error" in body:
            self.refusals += 1
            raise ApiError(*body["error"])
        if body.get("model") == "down" and not self.back:
            self.refusals += 1
            raise ApiError(self.status, "Its weights are missing.")
        return {}

    async def refused(self, times):
        async with asyncio.timeout(60):
            while self.refusals < times:
                await asyncio.sleep(0.001)


DOWN, UP = {"model": "down"}, {"model": "up"}


@pytest.mark.parametrize("status", [503, 429])
def test_a_batch_waits_for_its_model_says_why_and_then_loses_no_line(tmp_path, status):
    async def run():
        async with batch_server(tmp_path, models := Models(status), max_num_seqs=4) as server:
            batch = await server.start([DOWN] * 40)
            await models.refused(100)
            batch = await server.until(batch, lambda batch: batch.errors)
            [error] = batch.errors.data
            assert (batch.status, batch.request_counts.failed, error.code) == ("in_progress", 0, "model_unavailable")
            assert error.message.endswith("Its weights are missing.")
            models.back = True
            batch = await server.ended(batch)
            assert (batch.status, batch.request_counts.completed) == ("completed", 40) and not batch.errors

    with capture_logs() as logs:
        asyncio.run(run())
    assert [log["event"] for log in logs] == ["stored_work_waiting", "batch_ended"]


def test_however_many_lines_wait_there_is_one_try_after_each_pause_and_the_pauses_grow(tmp_path, monkeypatch):
    async def run():
        pauses, steps = asyncio.Queue(), asyncio.Semaphore(0)

        async def pause(event, seconds):
            pauses.put_nowait(seconds)
            await steps.acquire()

        monkeypatch.setattr("server.jobs.outages.is_set_within", pause)
        async with batch_server(tmp_path, models := Models(), max_num_seqs=16) as server:
            for batch in [await server.start([DOWN] * 100) for _ in range(2)]:
                await server.until(batch, lambda batch: batch.errors)
            first_refusals, lengths = models.refusals, []
            for tries in range(1, 6):
                lengths.append(await pauses.get())
                steps.release()
                await models.refused(first_refusals + tries)
            assert first_refusals <= 32 and models.refusals == first_refusals + 5
            assert lengths == [0.001, 0.002, 0.004, 0.004, 0.004]

    asyncio.run(run())


def test_other_models_lines_and_later_batches_pass_those_that_wait_until_those_are_cancelled(tmp_path):
    async def run():
        async with batch_server(tmp_path, Models(), max_num_seqs=1) as server:
            first, later = await server.start([DOWN, UP] * 10), await server.start([UP] * 3)
            assert (await server.ended(later)).request_counts.completed == 3
            counts = (await server.batches.cancel("", first.id)).request_counts
            assert (counts.completed, counts.failed) == (10, 0)
            first = await server.ended(first)
            assert [line["error"]["code"] for line in server.lines(first.error_file_id)] == ["batch_cancelled"] * 10
            assert not first.errors

    asyncio.run(run())


def test_lines_that_wait_expire_with_the_window(tmp_path, monkeypatch):
    async def run():
        async with batch_server(tmp_path, Models()) as server:
            batch = await server.ended(await server.start([DOWN]))
            assert (batch.status, server.lines(batch.error_file_id)[0]["error"]["code"]) == ("expired", "batch_expired")

    monkeypatch.setattr("server.jobs.batches.COMPLETION_WINDOW_SECONDS", 1)
    asyncio.run(run())


@pytest.mark.parametrize("error", [[500, "It crashed.", None, "worker_crashed"], [503, "Gone.", None, "worker_lost"]])
def test_a_line_that_kills_workers_fails_alone(tmp_path, error):
    async def run():
        async with batch_server(tmp_path, Models()) as server:
            batch = await server.ended(await server.start([{}, {"error": error}, {}]))
            [line] = server.lines(batch.error_file_id)
            assert (line["custom_id"], line["response"]["body"]["error"]["code"]) == ("r1", "worker_crashed")

    asyncio.run(run())


def test_a_long_line_that_was_let_through_holds_no_others_back_once_the_model_has_answered(tmp_path):
    async def run():
        models, begun = Models(), []

        async def first_never_ends(body, caller):
            if models.back and not begun:
                begun.append(body)
                raise await caller.leaves()
            return await models(body, caller)

        async with batch_server(tmp_path, first_never_ends, max_num_seqs=2) as server:
            batch = await server.start([DOWN] * 20)
            await models.refused(10)
            models.back = True
            await server.until(batch, lambda batch: batch.request_counts.completed == 19 and not batch.errors)

    asyncio.run(run())


def test_a_request_gives_the_refusal_at_its_deadline():
    request = RetriedRequest(
        respond=partial(responding(Models()), json.dumps(DOWN)),
        request_id="id",
        tenant="",
        kind="batch",
        path="/",
        interrupted=asyncio.Event(),
        deadline=time.time(),
    )
    with pytest.raises(ApiError) as caught:
        asyncio.run(request.run(read=None))
    assert (caught.value.status, caught.value.message) == (503, "Its weights are missing.")
