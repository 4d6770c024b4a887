"""Stored and background responses in a data folder: their quota, their 30 days, and a disk that fails."""

import asyncio
import contextlib
import threading
import time

import openai
import pytest

from config.settings import Settings
from server.errors import ApiError
from server.inference.generation import Generation
from server.inference.response_store import StoredResponse
from server.store.records import open_records
from server.store.responses import DiskStores
from tests.e2e.live import PATIENCE, wait_until
from tests.server.scripted import ScriptedServer
from tests.server.store.folders import execute, make_read_only, refuse_writes

DAY = 24 * 3600


@pytest.fixture
def serve(byte_level, tmp_path):
    """Starts a server on the test's folder, with the replies that its model is going to give."""

    @contextlib.contextmanager
    def start(*replies, **settings):
        server = ScriptedServer(byte_level, data_dir=str(tmp_path), **settings)
        for reply in replies:
            text, finish = reply if isinstance(reply, tuple) else (reply, "stop")
            server.will_say(text, finish)
        with server:
            yield server, server.openai.responses

    return start


def ended(responses, response):
    def poll():
        return (now := responses.retrieve(response.id)).status not in ("queued", "in_progress") and now

    return wait_until(poll, "the response")


def said(responses, response):
    return [item.content[0].text for item in responses.input_items.list(response.id, order="asc")]


def counted_bytes(folder):
    return execute(folder, "SELECT total(bytes) FROM response_bytes")[0][0]


def test_more_than_memory_would_hold_is_kept_across_a_restart(serve):
    with serve(*["Yes."] * 8, response_store_bytes="4KiB") as (_, responses):
        made = [responses.create(input="word " * 300, background=number % 2 == 1) for number in range(8)]
        made = [ended(responses, each) for each in made]
    with serve(response_store_bytes="4KiB") as (_, responses):
        assert [responses.retrieve(each.id) for each in made] == made and all(each.store for each in made)


def test_a_full_quota_deletes_nothing_refuses_only_background_requests_and_is_one_keys(serve):
    with serve(*["Yes."] * 20, response_disk_bytes="8KiB", api_key="none,other") as (server, responses):
        made = [responses.create(input="word " * 100) for _ in range(6)]
        kept = [each for each in made if each.store]
        assert 1 < len(kept) < 6 and [responses.retrieve(each.id) for each in kept] == made[: len(kept)]
        with pytest.raises(openai.NotFoundError, match=r"30 days.*8(\.0+)? KiB \(response-disk-bytes\)"):
            responses.retrieve(made[-1].id)
        *_, last = responses.create(input="word " * 100, stream=True)
        assert (last.type, last.response.store) == ("response.completed", False)
        with pytest.raises(openai.APIStatusError, match="response-disk-bytes") as refusal:
            responses.create(input="word " * 100, background=True)
        assert (refusal.value.status_code, refusal.value.code) == (413, "response_quota_exceeded")
        assert server.openai.with_options(api_key="other").responses.create(input="word " * 100).store
        responses.delete(kept[0].id)
        assert responses.create(input="word " * 100).store


def test_an_accepted_response_is_kept_beyond_the_quota_with_the_end_of_its_stream(serve):
    with serve("word " * 1000, response_disk_bytes="4KiB") as (_, responses):
        *_, last = responses.create(input="hi", background=True, stream=True)
        assert responses.retrieve(last.response.id).output_text == "word " * 1000
        assert list(responses.retrieve(last.response.id, stream=True, starting_after=3)) == [last]


def test_a_store_of_zero_bytes_stores_none(serve, tmp_path):
    with serve("Yes.", response_store_bytes=0) as (_, responses):
        assert responses.create(input="hi").store is False
        with pytest.raises(openai.BadRequestError, match="response-store-bytes is 0"):
            responses.create(input="hi", background=True)
    assert not counted_bytes(tmp_path)


def test_a_conversation_takes_room_once_and_gives_it_back_with_its_last_response(serve, tmp_path):
    texts, made = [f"{number} " + "-" * 2000 for number in range(20)], []
    with serve(*["Yes."] * 20) as (_, responses):
        for text in texts:
            made.append(responses.create(input=text, previous_response_id=made[-1].id if made else None))
        assert 20 * 2000 < counted_bytes(tmp_path) < 20 * 5000  # a copy for each turn would be 210 texts
        for each in made[:9] + made[10:-1]:
            responses.delete(each.id)
        assert said(responses, made[-1])[::2] == texts
        responses.delete(made[-1].id)
        assert said(responses, made[9])[::2] == texts[:10]
        assert not execute(tmp_path, "SELECT 1 FROM history_items WHERE instr(item, CAST('10 -' AS BLOB))")
        responses.delete(made[9].id)
    assert (counted_bytes(tmp_path), execute(tmp_path, "SELECT * FROM history_items")) == (0, [])


def test_a_response_is_there_for_30_days_and_then_swept_away(tmp_path, monkeypatch):
    async def sweep_after(seconds):
        monkeypatch.setattr(time, "time", lambda: 1_000_000 + seconds)
        await stores.sweep()
        return execute(tmp_path, "SELECT count(*) FROM responses")[0][0]

    monkeypatch.setattr(time, "time", lambda: 1_000_000)
    with open_records(settings := Settings(data_dir=str(tmp_path))) as records:
        stores = DiskStores(settings, records)
        for number in range(120):
            stores.of("").put(f"resp_{number}", StoredResponse(b"{}", b"[1,%d]" % number))
        assert asyncio.run(sweep_after(30 * DAY - 1)) == 120
        assert stores.of("").get("resp_7") == StoredResponse(b"{}", b"[1,7]")
        assert asyncio.run(sweep_after(30 * DAY)) == 0 and not counted_bytes(tmp_path)


def test_a_disk_that_hangs_holds_up_no_request_that_does_not_need_it(serve):
    with serve("Kept.", "Yes.") as (server, responses):
        kept, hanging, goes_on = responses.create(input="hi"), threading.Event(), threading.Event()
        disk = threading.Thread(
            target=server.records.read_now, args=[lambda _: (hanging.set(), goes_on.wait(PATIENCE))]
        )
        disk.start()
        hanging.wait(PATIENCE)
        readers = [threading.Thread(target=responses.retrieve, args=[kept.id]) for _ in range(3)]
        for reader in readers:
            reader.start()
        assert responses.create(input="hi", store=False).output_text == "Yes."
        assert all(reader.is_alive() for reader in readers)
        goes_on.set()
        for thread in disk, *readers:
            thread.join()


def test_one_that_ends_on_a_failing_disk_is_run_again_with_the_same_seed_after_a_restart(serve):
    with serve(("", "never")) as (server, responses):
        queued = responses.create(input="hi", background=True)
        seeds = wait_until(lambda: server.seeds, "it to run")
    with pytest.MonkeyPatch.context() as patches:
        make_read_only(patches)
        with serve("Yes.") as (server, responses):
            assert ended(responses, queued).output_text == "Yes." and server.seeds == seeds
    with serve("Yes.") as (server, responses):
        assert ended(responses, queued).output_text == "Yes." and server.seeds == seeds
    with serve() as (server, responses):
        assert responses.retrieve(queued.id).output_text == "Yes." and not server.prompts


def test_what_a_failing_disk_did_not_take_waits_in_bounded_memory_until_it_recovers(serve):
    with serve(*["Yes."] * 6, response_store_bytes="6KiB") as (server, responses):
        refuse_writes(server)
        made = [responses.create(input="word " * 100) for _ in range(6)]
        kept = [each for each in made if each.store]
        assert 1 < len(kept) < 6 and [responses.retrieve(each.id) for each in kept] == made[: len(kept)]
        refuse_writes(server, False)
    with serve() as (_, responses):
        assert [responses.retrieve(each.id) for each in kept] == kept


def test_a_deletion_or_a_cancellation_that_the_disk_refuses_changes_nothing(serve):
    with serve("Yes.", ("", "never")) as (server, responses):
        stored, running = responses.create(input="hi"), responses.create(input="go on", background=True)
        wait_until(lambda: len(server.prompts) == 2, "it to run")
        refuse_writes(server)
        for attempt, response in (responses.delete, stored), (responses.delete, running), (responses.cancel, running):
            with pytest.raises(openai.InternalServerError) as refusal:
                attempt(response.id)
            assert refusal.value.status_code == 507
        assert responses.retrieve(stored.id) == stored and responses.retrieve(running.id).status == "in_progress"
        refuse_writes(server, False)
        assert responses.cancel(running.id).status == "cancelled" and said(responses, running) == ["go on"]
    with serve() as (_, responses):
        assert responses.retrieve(stored.id) == stored and responses.retrieve(running.id).status == "cancelled"


def test_one_whose_earlier_responses_were_deleted_runs_from_the_same_prompt_after_a_restart(serve):
    search = {"type": "web_search_call", "results": "Found."}  # the prompt has no id for it, and the listing has one
    with serve("First.", "Other.", ("", "never")) as (server, responses):
        first, other = responses.create(input="one"), responses.create(input="two")
        given = [{"type": "item_reference", "id": other.output[0].id}, search, {"role": "user", "content": "three"}]
        queued = responses.create(input=given, previous_response_id=first.id, background=True)
        wait_until(lambda: len(server.prompts) == 3, "it to run")
        server.will_say("")
        responses.create(input=given, previous_response_id=first.id)
        for each in first, other:
            responses.delete(each.id)
        *_, prompt, in_foreground = server.prompts
    with serve("Third.") as (server, responses):
        done = ended(responses, queued)
        assert (done.output_text, done.previous_response_id) == ("Third.", first.id)
        assert server.prompts == [prompt] == [in_foreground] and "First." in prompt and "Other." in prompt


def test_a_key_may_hold_only_so_much_memory_in_requests_that_have_not_ended(serve, monkeypatch):
    monkeypatch.setattr("server.jobs.background_responses._MOST_OPEN_BYTES", 128 << 10)
    with serve(*[("", "never")] * 3) as (_, responses):
        first, _ = (responses.create(input="hi", background=True) for _ in range(2))
        with pytest.raises(openai.RateLimitError, match="2 background responses that have not ended"):
            responses.create(input="hi", background=True)
        responses.cancel(first.id)
        assert responses.create(input="hi", background=True).status == "queued"


def test_one_that_ends_where_the_disk_has_room_only_for_small_changes_survives_a_restart(serve):
    with serve("word " * 1500) as (server, responses):
        server.records.read_now(lambda connection: connection.execute("PRAGMA max_page_count = 1"))  # as it is now
        done = ended(responses, responses.create(input="hi", background=True))
        assert done.output_text == "word " * 1500
    with serve("word " * 1500) as (server, responses):
        assert ended(responses, done).output == done.output and len(server.prompts) == 1


@pytest.mark.parametrize(("code", "ending"), [("model_files_changed", "completed"), ("worker_lost", "failed")])
def test_a_stream_that_loses_its_model_begins_anew_unless_it_keeps_costing_the_worker(serve, monkeypatch, code, ending):
    def fail(generation, error, real=Generation.fail):
        real(generation, ApiError(503, "No model.", code=code) if "Out of memory" in error.message else error)

    monkeypatch.setattr(Generation, "fail", fail)
    monkeypatch.setattr("server.jobs.background_responses._SECONDS_BETWEEN_RUNS", 0)
    with serve(*[("Old", None)] * 3, "New.") as (_, responses):
        events = list(responses.create(input="hi", background=True, stream=True))
    kinds = [event.type for event in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (kinds.count("response.created"), kinds[-1]) == (4 if ending == "completed" else 3, f"response.{ending}")
    assert ending == "failed" or events[-1].response.output_text == "New."
