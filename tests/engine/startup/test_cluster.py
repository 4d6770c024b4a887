"""What stages reserve of a cluster, and the files that each is given. None of it starts Ray."""

import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants

from config.errors import StartupError
from config.machine import FreeMemory
from config.settings import Settings
from engine.kernels.gpu import Gpu
from engine.messages import GeneratorModel, Machine, Node
from engine.models.checkpoints.shards import read_index, shard_files
from engine.models.checkpoints.tensor_files import TensorFiles
from engine.models.reading import read_spec
from engine.startup.cluster.shares import NoRoomError, Resources, check_successors, first_shares, later_shares
from engine.startup.cluster.stage_files import on_this_node, sources_of
from engine.startup.device_choice import plan_on_cpu
from tests.engine.harness import VOCABULARY, random_model
from tests.server.stand_in_hub import StandInHub

GIB = 1 << 30


def free(name, cores, gpus=0):
    return Resources(f"id of {name}", name, cores, gpus, memory=10 * GIB)


def node(name, threads=4, gpu=None, memory=8 * GIB, kernels="avx2 kernels"):
    return Node(name, FreeMemory(memory), threads, gpu, kernels)


def shares(stages, own, *others, **settings):
    chosen = first_shares(Settings(pipeline_parallel_size=stages, **settings), own, others)
    return [(share.name, share.cores, share.gpus) for share in chosen]


def test_stages_on_cpus_take_this_node_and_then_those_with_the_most_cores():
    nodes = free("own", 2), free("small", 4), free("full", 0), free("large", 16)
    assert shares(3, *nodes) == [("own", 2, 0), ("large", 16, 0), ("small", 4, 0)]
    assert shares(2, *nodes, threads=2) == [("own", 2, 0), ("large", 2, 0)]


def test_each_gpu_takes_a_stage_before_any_cpu_does_and_the_last_stage_is_on_one():
    nodes = free("own", 8, gpus=2), free("cpu", 64), free("card", 6, gpus=1)
    assert shares(3, *nodes) == [("own", 4, 1), ("own", 4, 1), ("card", 6, 1)]
    assert shares(4, *nodes) == [("own", 4, 1), ("own", 4, 1), ("cpu", 64, 0), ("card", 6, 1)]
    assert shares(2, *nodes, device="cpu") == [("own", 8, 0), ("cpu", 64, 0)]


def test_only_a_stage_on_the_cpu_reserves_its_memory_limit():
    settings = Settings(pipeline_parallel_size=2, memory_limit=GIB)
    assert [share.memory for share in first_shares(settings, free("own", 2), [free("card", 2, gpus=1)])] == [GIB, 0]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({}, "has room for 2: own has 4 cores and 1 GPU free, other has 2 cores and no GPU free.*ask for 2 stages"),
        ({"threads": 3}, r"3 cores \(threads is 3\), but the Ray cluster has room for 1"),
        ({"device": "cuda"}, r"a GPU \(device is cuda\).*has room for 1"),
        ({"threads": 5}, "The first stage runs on this machine"),
    ],
)
def test_a_cluster_without_room_is_refused_with_what_it_has(settings, words):
    with pytest.raises(NoRoomError, match=words):
        shares(3, free("own", 4, gpus=1), free("other", 2), **settings)


def test_a_successors_stages_go_back_to_their_nodes_and_a_lost_one_to_a_spare_that_is_as_large():
    first = [node("own"), node("gone"), node("kept")]
    others = [free("kept", 8), free("small", 3), free("spare", 4)]
    assert [each.name for each in later_shares(Settings(), first, free("own", 8), others)] == ["own", "spare", "kept"]
    with pytest.raises(NoRoomError, match="no room for stage 1, which first ran on gone and needs a node with 4 cores"):
        later_shares(Settings(), first, free("own", 8), others[:2])
    with pytest.raises(NoRoomError, match="needs a GPU"):
        later_shares(Settings(), [node("own"), node("gone", gpu=Gpu("card", 1, GIB))], free("own", 8), others)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    random_model(folder, shard="40KB", num_hidden_layers=6)
    return folder


def test_a_node_stands_in_for_another_only_with_the_same_kernels_and_room_for_the_plan(model):
    first = (node("own"), node("gone"))
    machine = Machine(first[0].memory, 4, nodes=first)
    settings = Settings(pipeline_parallel_size=2, kv_cache_budget=GIB)
    plan = plan_on_cpu(settings, machine, read_spec(model), None, ())
    check_successors(plan, first, (first[0], node("spare", memory=4 * GIB)))
    with pytest.raises(StartupError, match="spare has only 512"):
        check_successors(plan, first, (first[0], node("spare", memory=GIB // 2)))
    with pytest.raises(StartupError, match="spare has neon kernels"):
        check_successors(plan, first, (first[0], node("spare", kernels="neon kernels")))


def last_stage_of(folder, **settings):
    """What the worker gives the node of the last two layers."""
    settings = Settings(weight_cache="off", **settings)
    generator = GeneratorModel(read_spec(folder), str(folder), VOCABULARY)
    return settings, generator, sources_of(settings, generator, range(4, 6))


def shards_with(model, *parts):
    return {shard for name, shard in read_index(model).items() if any(part in name for part in parts)}


def test_a_node_needs_only_its_own_shards_but_those_to_the_last_byte(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    stage = last_stage_of(folder)
    needed = shards_with(model, "layers.0.", "layers.4.", "layers.5.", "embed", "model.norm", "lm_head")
    assert len(needed) < len(shard_files(model)) - 3
    for shard in set(shard_files(model)) - needed:
        (folder / shard).unlink()
    with on_this_node(*stage) as moved:
        assert {name for name in read_index(model) if "layers.4." in name} < set(TensorFiles(Path(moved.folder)))
    assert not Path(moved.folder).exists()

    shard = folder / max(needed)
    shard.write_bytes(shard.read_bytes()[:-1] + b"!")
    with pytest.raises(StartupError, match=f"{shard} differs from the worker's"), on_this_node(*stage):
        pass
    shard.unlink()
    with pytest.raises(StartupError, match=f"It has no {shard}"), on_this_node(*stage):
        pass


def test_a_node_fetches_only_its_own_shards_from_the_hub_at_the_workers_commit(model, tmp_path, monkeypatch):
    with StandInHub(tmp_path / "home") as hub:
        endpoint = hub.env["HF_ENDPOINT"]
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        commit = hub.publish("owner/tiny", model)
        hub.publish("owner/tiny", {"config.json": "{}"})
        workers_copy = shutil.copytree(model, tmp_path / "worker" / "models--owner--tiny" / "snapshots" / commit)
        stage = last_stage_of(workers_copy, download_dir=str(tmp_path / "node"))
        shutil.rmtree(workers_copy)
        with on_this_node(*stage) as moved:
            assert read_spec(Path(moved.folder)) == read_spec(model)
        needed = shards_with(model, "layers.0.", "layers.4.", "layers.5.", "embed", "model.norm", "lm_head")
        assert sorted(hub.weights_downloaded) == sorted(f"owner/tiny/{shard}" for shard in needed)
        asked = len(hub.asked)
        with on_this_node(*stage):
            assert len(hub.asked) == asked
