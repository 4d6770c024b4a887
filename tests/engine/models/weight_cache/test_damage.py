"""A file that is damaged, cut short or stale is written again, and no answer changes."""

import gc
import os
import shutil

import pytest
from structlog.testing import capture_logs

from config.file_stamps import FilesChangedError
from engine.kernels.cpu.weight_file_format import FileWriter
from tests.engine.families import edit_config, edit_weights
from tests.engine.models.weight_cache.caching import (
    answer,
    cached_files,
    event_of,
    flip_byte,
    model_folders,
    start,
    written_bytes,
)


@pytest.fixture
def folder(model, cache):
    start(model, cache)
    [folder] = model_folders(cache)
    return folder


@pytest.mark.parametrize("name", ["embeddings", "layer-1", "layer-2-experts", "output"])
def test_a_damaged_piece_is_packed_again_on_its_first_use(model, cache, folder, expected, name):
    intact = cached_files(cache)
    flip_byte(folder / name, 70)
    with (folder / name).open("rb") as damaged:
        engine, events = start(model, cache)
        assert written_bytes(events) == 0  # nothing is read in advance
        with capture_logs() as logs:
            assert answer(engine) == expected
        assert damaged.read() != intact[name]  # it was replaced, and not mended in place
    repair = event_of(logs, "weight_cache_repaired")
    assert (repair["file"], repair["pieces"]) == (str(folder / name), 1)
    assert cached_files(cache) == intact


def test_files_that_are_cut_short_before_their_first_use_are_written_again(model, cache, folder, expected):
    intact = cached_files(cache)
    engine, _ = start(model, cache)
    for name in "layer-0", "layer-0-experts":
        os.truncate(folder / name, 100)
    assert answer(engine) == expected
    assert cached_files(cache) == intact


SPOILERS = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: os.truncate(path, 0),
    "a byte short": lambda path: os.truncate(path, path.stat().st_size - 1),
    "a byte long": lambda path: os.truncate(path, path.stat().st_size + 1),
    "without its first page": lambda path: path.write_bytes(path.read_bytes()[4096:]),
    "a damaged index": lambda path: flip_byte(path, -60),
    "a damaged size of the index": lambda path: flip_byte(path, -21),
    "another version": lambda path: flip_byte(path, -12),
    "another layer's": lambda path: shutil.copy(path.with_name("layer-2"), path),
}


@pytest.mark.parametrize("spoil", SPOILERS)
def test_a_start_writes_again_only_the_file_that_is_not_whole(model, cache, folder, expected, spoil):
    intact = cached_files(cache)
    SPOILERS[spoil](folder / "layer-0")
    engine, events = start(model, cache)
    assert written_bytes(events) == len(intact["layer-0"])
    assert cached_files(cache) == intact
    assert answer(engine) == expected


def test_a_folder_that_is_removed_under_a_running_model_changes_nothing(model, cache, folder, expected):
    engine, _ = start(model, cache, enable_prefix_caching=False)
    assert answer(engine) == expected
    shutil.rmtree(cache)
    gc.collect()
    assert answer(engine) == expected


def halve_outputs(weights):
    return weights | {name: tensor / 2 for name, tensor in weights.items() if "o_proj" in name}


def test_new_weights_of_the_same_size_and_time_never_get_the_old_files(tmp_path, model, cache, folder, expected):
    copy = shutil.copytree(model, tmp_path / "copy")
    assert written_bytes(start(copy, cache)[1]) == 0  # where the files lie does not matter
    before = (copy / "model.safetensors").stat()
    edit_weights(copy, halve_outputs)
    os.utime(copy / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert answer(start(copy, cache)[0]) == answer(start(copy, "off")[0]) != expected

    [new] = set(model_folders(cache)) - {folder}
    shutil.copy(folder / "layer-1", new)
    engine, events = start(copy, cache)
    assert written_bytes(events) > 0 and answer(engine) != expected


def test_all_that_decides_the_bytes_has_a_part_in_the_name(tmp_path, model, cache, folder):
    copy = shutil.copytree(model, tmp_path / "copy")
    for settings in {"max_model_len": 64}, {"kv_cache_dtype": "int8"}, {"threads": 2}:
        assert written_bytes(start(copy, cache, **settings)[1]) == 0
    for settings in {"dtype": "bfloat16"}, {"quantization": "int8"}, {"quantization": "int4"}, {"kernels": "portable"}:
        start(copy, cache, **settings)
    edit_config(copy, lambda config: config | {"rms_norm_eps": 0.1})
    start(copy, cache)
    assert len(model_folders(cache)) == 6


def test_weights_that_change_while_they_are_packed_leave_no_file_of_the_new_ones(tmp_path, model, cache, monkeypatch):
    copy = shutil.copytree(model, tmp_path / "copy")
    commit = FileWriter.commit

    def commit_and_change(writer, contents):
        index = commit(writer, contents)
        if index.name.endswith("/layer-0"):
            edit_weights(copy, halve_outputs)
        return index

    monkeypatch.setattr(FileWriter, "commit", commit_and_change)
    with pytest.raises(FilesChangedError, match=r"model\.safetensors"):
        start(copy, cache)
    assert {name for name in cached_files(cache) if "layer" in name} == {"layer-0", "layer-0-experts"}
