"""The folder's bound, and what happens to a model that cannot be cached."""

import gc
import os
from pathlib import Path

import pytest

from config.errors import StartupError
from engine.models.weight_cache import folder as folder_module
from engine.models.weight_cache import loading
from engine.models.weight_cache.errors import CacheUnusableError
from engine.models.weight_cache.folder import ModelFolder
from engine.startup import planning
from engine.startup.expert_streaming import ExpertStreaming
from tests.engine.families import family_model
from tests.engine.harness import random_model
from tests.engine.models.weight_cache.caching import answer, event_of, model_folders, start, written_bytes


def folder_of(cache, letter):
    return cache / f"weights-v1-{letter * 32}"


def put(cache, letter, size, last_used):
    folder = folder_of(cache, letter)
    folder.mkdir(parents=True)
    (folder / "layer-0").write_bytes(bytes(size))
    os.utime(folder, (last_used, last_used))


def letters(cache):
    return "".join(folder.name[-1] for folder in model_folders(cache))


def test_the_least_recently_used_go_first_and_never_one_in_use(cache):
    for letter, last_used in zip("abcd", (3, 1, 2, 4), strict=True):
        put(cache, letter, 100, last_used)
    in_use = ModelFolder(folder_of(cache, "b"), budget=None)
    os.utime(in_use.path, (1, 1))
    (cache / "notes").mkdir()
    (cache / "notes" / "mine.partial").write_bytes(bytes(1000))

    new = ModelFolder(folder_of(cache, "e"), budget=500)
    new.reserve({"layer-0": 100}).close()
    assert letters(cache) == "abcde"
    new.reserve({"layer-0": 101}).close()
    assert letters(cache) == "abde"
    with pytest.raises(CacheUnusableError, match=r"needs 401 B more .*budget is 500 B and models in use take 100 B"):
        new.reserve({"layer-0": 401})
    assert letters(cache) == "abde"  # none goes in vain
    new.reserve({"layer-0": 400}).close()
    assert letters(cache) == "be" and (cache / "notes" / "mine.partial").exists()


def test_room_is_promised_once_for_each_file_however_many_write_it(cache):
    writer, twin, other = (ModelFolder(folder_of(cache, letter), budget=100) for letter in "aab")
    promise = writer.reserve({"layer-0": 60})
    twin.reserve({"layer-0": 60, "layer-1": 40}).close()
    for folder in twin, other:
        with pytest.raises(CacheUnusableError):
            folder.reserve({"layer-1": 41})
    promise.close()
    other.reserve({"layer-1": 100}).close()


def test_a_model_takes_the_place_of_another_once_that_is_out_of_use(model, cache, expected):
    running, events = start(model, cache, dtype="float16")
    [first] = model_folders(cache)
    budget = written_bytes(events) + 100_000
    engine, events = start(model, cache, weight_cache_budget=budget)
    assert "weight-cache-budget is" in event_of(events, "weight_cache_unused")["message"]
    assert answer(engine) == expected
    del running
    gc.collect()
    _, events = start(model, cache, weight_cache_budget=budget)
    assert event_of(events, "weight_cache_evicted")["folder"] == str(first)
    assert written_bytes(events) > 0 and not first.exists()


def test_a_model_beyond_the_default_bound_keeps_its_draft_model_and_no_other(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(folder_module, "AUTO_BUDGET", 1)
    random_model(tmp_path / "target", num_hidden_layers=1)
    random_model(tmp_path / "draft", seed=1, num_hidden_layers=1)
    start(tmp_path / "target", cache, speculative=str(tmp_path / "draft"))
    gc.collect()
    put(cache, "a", 100, last_used=1)
    _, events = start(tmp_path / "target", cache, speculative=str(tmp_path / "draft"))
    assert written_bytes(events) == 0
    assert event_of(events, "weight_cache_evicted")["folder"] == str(folder_of(cache, "a"))


def test_auto_writes_only_for_a_model_that_does_not_fit_and_says_how_much(model, tmp_path, expected, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert start(model, "auto")[1] == []
    assert not list(tmp_path.iterdir())

    monkeypatch.setattr(planning, "plan_streaming", lambda layers, *_: ExpertStreaming(tuple(layers), 3))
    engine, events = start(model, "auto")
    writing = event_of(events, "weight_cache_writing")
    assert model_folders(tmp_path / "octavo" / "weights") == [Path(writing["folder"])]
    assert "does not fit the memory" in writing["message"]
    assert written_bytes(events) / 2 < writing["bytes"] < written_bytes(events)  # so small a model is mostly padding
    assert answer(engine) == expected


def test_a_folder_that_cannot_be_made_is_refused_only_for_a_model_beyond_the_memory(
    model, tmp_path, expected, monkeypatch
):
    (tmp_path / "file").touch()
    engine, events = start(model, tmp_path / "file" / "cache")
    assert "cannot be made (Not a directory)" in event_of(events, "weight_cache_unused")["message"]
    assert answer(engine) == expected
    monkeypatch.setattr(loading, "free_memory", lambda: 1000)
    with pytest.raises(StartupError, match=r"of memory is free.* cannot be made \(Not a directory\)"):
        start(model, tmp_path / "file" / "cache")


def test_the_reference_kernels_and_the_generic_path_say_that_they_have_no_cache(model, tmp_path, cache):
    _, events = start(model, cache, kernels="reference")
    assert "this is the reference back end" in event_of(events, "weight_cache_unused")["message"]
    family_model(tmp_path / "generic", "olmo2")
    _, events = start(tmp_path / "generic", cache)
    assert "it runs on the generic path" in event_of(events, "weight_cache_unused")["message"]
    assert not cache.exists()


def test_the_front_end_is_told_whether_the_weights_are_mapped(model, cache):
    assert start(model, cache)[0].ready().maps_weights
    assert not start(model, "auto")[0].ready().maps_weights
