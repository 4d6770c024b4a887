"""Writers that are killed or run side by side, and disks that are full or read-only."""

import contextlib
import multiprocessing
import shutil
import signal

import pytest

from tests.engine.models.weight_cache import children
from tests.engine.models.weight_cache.caching import answer, cached_files, event_of, start, written_bytes

PATIENCE = 300  # seconds; reached only when something hangs
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload([children.__name__])


@contextlib.contextmanager
def child(function, *arguments):
    """Gives a function that waits for the child, and returns its exit code and its result."""
    ours, theirs = FORKS.Pipe(duplex=False)
    process = FORKS.Process(target=children.run, args=(theirs, function, *arguments))
    process.start()
    theirs.close()

    def outcome():
        assert ours.poll(PATIENCE)
        result = None
        with contextlib.suppress(EOFError):
            result = ours.recv()
        process.join(PATIENCE)
        return process.exitcode, result

    try:
        yield outcome
    finally:
        process.kill()


def on_own_disk(function, size, model, cache):
    with child(children.on_own_disk, function, size, model, cache) as outcome:
        status, result = outcome()
    assert status == 0
    return result or pytest.skip("this system lets no process mount a file system of its own")


def test_a_start_goes_on_from_where_a_killed_writer_was(model, cache, expected):
    with child(children.die_while_writing, model, cache) as outcome:
        assert outcome() == (-signal.SIGKILL, None)
    assert any(name.endswith(".partial") for name in cached_files(cache))
    engine, events = start(model, cache)
    files = cached_files(cache)
    assert not any(name.endswith(".partial") for name in files)
    assert written_bytes(events) == sum(len(files[name]) for name in ("final-norm", "layer-2", "layer-2-experts"))
    assert answer(engine) == expected


def test_two_writers_at_once_share_the_work_and_neither_waits(model, cache, expected):
    paused, go_on = FORKS.Event(), FORKS.Event()
    with child(children.pause_while_writing, model, cache, paused, go_on) as outcome:
        assert paused.wait(PATIENCE)
        engine, events = start(model, cache)
        assert any(name.startswith("layer-1.") for name in cached_files(cache))  # a live writer's file is not swept
        go_on.set()
        _, (other_reply, other_events) = outcome()
    assert answer(engine) == other_reply == expected
    assert written_bytes(events) + written_bytes(other_events) == sum(map(len, cached_files(cache).values()))


def test_nothing_is_written_to_a_disk_that_has_no_room_for_all(model, cache, expected):
    reply, events, names = on_own_disk(start, 200_000, model, cache)
    assert "the disk can spare only" in event_of(events, "weight_cache_unused")["message"]
    assert reply == expected and names == []


def test_a_disk_that_fills_up_meanwhile_leaves_the_model_in_memory(model, cache, expected):
    reply, events, names = on_own_disk(children.fill_up_while_writing, 4_000_000, model, cache)
    assert "layer-1 cannot be written (No space left on device)" in event_of(events, "weight_cache_unused")["message"]
    assert reply == expected
    assert sorted(names) == ["embeddings", "layer-0", "layer-0-experts", "output"]


def test_a_read_only_folder_is_mapped_and_its_damage_is_mended_in_memory(model, cache, expected):
    reply, events, _ = on_own_disk(children.start_read_only_and_damaged, 4_000_000, model, cache)
    assert written_bytes(events) == 0
    message = event_of(events, "weight_cache_repaired")["message"]
    assert "into memory, since the file cannot be written (Read-only file system)" in message
    assert reply == expected


def test_a_piece_is_never_mended_from_other_weights(tmp_path, model, cache):
    with child(children.repair_from_other_weights, shutil.copytree(model, tmp_path / "copy"), cache) as outcome:
        assert outcome() == (1, None)
    assert "output" not in cached_files(cache)
