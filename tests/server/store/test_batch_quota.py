"""What a key's batches may take of the disk, and of other keys' time."""

import asyncio

import pytest

from server.errors import ApiError
from server.store.batches import BatchRecord
from tests.server.store.batch_server import batch_server

QUOTA = 1 << 20
SLACK = 32 << 10  # pages of the records that are only partly filled


async def padded(body, caller):
    """Answers with as many bytes as the body asks for, or else never."""
    if "size" not in body:
        raise await caller.leaves()
    return {"text": "x" * body["size"]}


@pytest.mark.parametrize("size", [1200, 2000, 30_000, 2 * QUOTA])
def test_results_never_take_more_than_the_quota_and_each_that_was_counted_is_kept(tmp_path, monkeypatch, size):
    monkeypatch.setattr("server.store.batches._PIECE_BYTES", 1)  # only a piece is ever there twice

    async def run():
        async with batch_server(tmp_path, padded, file_store_bytes=QUOTA, max_num_seqs=16) as server:
            empty, most, counted = await server.disk_bytes(), 0, 0
            batch = await server.start([{"size": size}] * 700)
            while not (batch := await server.get(batch)).ended:
                most = max(most, await server.disk_bytes() - empty)
                counted = max(counted, batch.request_counts.completed)
            assert max(most, await server.disk_bytes() - empty) <= QUOTA + SLACK
            output, errors = server.lines(batch.output_file_id), server.lines(batch.error_file_id)
            assert len(output) == batch.request_counts.completed >= max(counted, QUOTA // size // 3)
            assert sorted(line["custom_id"] for line in output + errors) == sorted(f"r{n}" for n in range(700))
            assert {line["error"]["code"] for line in errors} == {"file_quota_exceeded"}

    asyncio.run(run())


def test_a_running_batch_keeps_no_copy_of_its_input_and_its_results_count_against_an_upload(tmp_path):
    async def run():
        async with batch_server(tmp_path, padded, file_store_bytes=QUOTA) as server:
            empty = await server.disk_bytes()
            batch = await server.start([{"size": 300_000}, {"prompt": "x" * 600_000}])
            await server.until(batch, lambda batch: batch.request_counts.completed)
            assert await server.disk_bytes() - empty < 900_000 + SLACK
            with pytest.raises(ApiError, match="file-store-bytes"):
                await server.upload([{"prompt": "x" * 200_000}])
            await server.upload([{"prompt": "x" * 100_000}])

    asyncio.run(run())


def test_cancelled_batches_stay_within_the_quota_and_deleting_their_files_gives_the_room_back(tmp_path):
    async def run():
        async with batch_server(tmp_path, padded, file_store_bytes=QUOTA) as server:
            empty, file_id = await server.disk_bytes(), await server.upload([{}] * 1000)
            made = await asyncio.gather(*(server.create(file_id) for _ in range(12)))
            await asyncio.gather(*(server.batches.cancel("", batch.id) for batch in made))
            ended = [await server.ended(batch) for batch in made]
            assert await server.disk_bytes() - empty <= QUOTA
            listed = [batch for batch in ended if batch.error_file_id]
            assert 3 <= len(listed) < 12 and {len(server.lines(batch.error_file_id)) for batch in listed} == {1000}
            assert {batch.errors.data[0].code for batch in ended if batch not in listed} == {"file_quota_exceeded"}
            for each in [file_id, *(batch.error_file_id for batch in listed)]:
                await server.files.delete("", each)
            assert QUOTA - 12 * 1000 < await server.files.room("") < QUOTA

    asyncio.run(run())


def test_the_records_of_ended_batches_are_bounded_too_and_the_oldest_go(tmp_path):
    async def run():
        async with batch_server(tmp_path, padded, file_store_bytes=40_000) as server:
            file_id = await server.upload([[]] * 20)
            ended = [await server.ended(await server.create(file_id)) for _ in range(30)]
            kept = await server.batches.records.page("", None, 100)
            assert 3 <= len(kept) < 10 and kept == ended[::-1][: len(kept)]
            assert len(kept[0].errors.data) == 20 and await server.files.room("") > 20_000

    asyncio.run(run())


def test_one_keys_many_batches_are_read_in_turns_with_anothers(tmp_path, monkeypatch):
    monkeypatch.setattr("server.jobs.batch_input._GROUP_BYTES", 3000)

    async def run():
        async with batch_server(tmp_path, padded, api_key="many: a,one: b") as server:
            large, small = await server.upload([{}] * 2000, "many"), await server.upload([{"size": 1}], "one")
            made = await asyncio.gather(*(server.create(large, "many") for _ in range(30)))
            await asyncio.gather(*(server.batches.cancel("many", batch.id) for batch in made))
            batch = await server.create(small, "one")
            assert (await server.ended(batch, "one")).request_counts.completed == 1
            assert not (await server.get(made[-1], "many")).request_counts.total

    asyncio.run(run())


def test_files_that_a_stop_left_half_written_are_finished_in_order(tmp_path, monkeypatch):
    bodies = [{"size": 9} if number % 3 else {} for number in range(30)]
    monkeypatch.setattr("server.jobs.batch_input._GROUP_BYTES", 3000)
    monkeypatch.setattr("server.store.batches._PIECE_BYTES", 500)

    async def run():
        real, stuck = BatchRecord.note_written, asyncio.Event()

        async def note_the_first_half(record, written, unanswered):
            if written.line > 15:
                stuck.set()
                raise asyncio.CancelledError
            await real(record, written, unanswered)

        with monkeypatch.context() as patch:
            patch.setattr(BatchRecord, "note_written", note_the_first_half)
            async with batch_server(tmp_path, padded) as server:
                batch = await server.until(await server.start(bodies), lambda b: b.request_counts.completed == 20)
                await server.batches.cancel("", batch.id)
                await stuck.wait()
        async with batch_server(tmp_path, padded) as server:
            batch = await server.ended(batch)
            ids = [[line["custom_id"] for line in server.lines(f)] for f in (batch.output_file_id, batch.error_file_id)]
            assert ids == [[f"r{n}" for n in range(30) if n % 3], [f"r{n}" for n in range(0, 30, 3)]]
            assert (batch.request_counts.completed, batch.request_counts.failed) == (20, 10)

    asyncio.run(run())


def test_results_outlast_the_loss_of_the_input(tmp_path):
    async def run():
        async with batch_server(tmp_path, padded) as server:
            batch = await server.until(await server.start([{"size": 9}, {}]), lambda b: b.request_counts.completed)
        server.files.path(batch.input_file_id).unlink()
        async with batch_server(tmp_path, padded) as server:
            batch = await server.ended(batch)
            assert (batch.status, batch.errors.data[0].code) == ("failed", "file_not_found")
            assert [line["custom_id"] for line in server.lines(batch.output_file_id)] == ["r0"]

    asyncio.run(run())
