"""The warning of a shortened context names its real cause, and its advice gives the whole context."""

import json
import re

import msgspec
import pytest
from structlog.testing import capture_logs

from config.machine import FreeMemory
from config.models_file import read_models_file
from config.settings import Settings
from engine.kernels.gpu import Gpu
from engine.models.reading import read_spec
from engine.startup.plan_log import plan_warnings
from server.api.remedies import explain
from server.commands import plan as plan_command
from server.registry import planner
from tests.engine.startup.specs import GIB, MIB, SMOLLM2_135M, plan_memory

# The model leaves some room in these, but not the 180 MiB of its whole context.
SHORT, SHORT_ON_GPU = 1150 * MIB, 750 * MIB


def warning_of(host=16 * GIB, cgroup=None, gpu_free=None, share=None, **given):
    settings = Settings(**given).within_memory(share) if share else Settings(**given)
    gpu = Gpu("A card", 2, gpu_free, total_bytes=10 * GIB) if gpu_free else None
    plan = plan_memory(as_the_worker_gets(settings), SMOLLM2_135M, 2, gpu_free or host, gpu=gpu, cgroup_bytes=cgroup)
    return capped(plan)


def as_the_worker_gets(settings):
    return Settings.from_wire(msgspec.msgpack.decode(msgspec.msgpack.encode(settings.to_wire())))


def capped(plan):
    return next((each.as_event() for each in plan_warnings(plan) if each.event == "max_model_len_capped"), None)


STEPS = {
    "kv_cache_budget": "raise --kv-cache-budget",
    "memory_limit": "raise --memory-limit",
    "cgroup": "give the container",
    "host": "give the host",
    "gpu": "more on the GPU",
    "gpu_memory_utilization": "raise --gpu-memory-utilization",
    "replica_share": "give each replica",
    "model_share": "set max-model-len",
    "model_memory_limit": "raise memory-limit in the model's table",
}


def steps_in(text):
    return {cause for cause, step in STEPS.items() if step in text}


@pytest.mark.parametrize(
    ("shortage", "cause", "others"),
    [
        ({"kv_cache_budget": "64MiB", "memory_limit": "8g"}, "kv_cache_budget", []),
        ({"memory_limit": SHORT, "cgroup": 8 * GIB}, "memory_limit", []),
        ({"cgroup": SHORT, "memory_limit": "8g"}, "cgroup", []),
        ({"host": SHORT, "cgroup": 8 * GIB}, "host", []),
        ({"gpu_free": SHORT_ON_GPU, "gpu_memory_utilization": 0.9}, "gpu", []),
        ({"gpu_free": 9 * GIB, "gpu_memory_utilization": 0.073}, "gpu_memory_utilization", []),
        ({"share": {"replica_share": SHORT}}, "replica_share", []),
        ({"memory_limit": SHORT, "cgroup": SHORT + MIB}, "memory_limit", ["cgroup"]),
        ({"kv_cache_budget": "64MiB", "memory_limit": SHORT}, "kv_cache_budget", ["memory_limit"]),
    ],
)
def test_the_log_and_the_page_name_the_cause_and_a_step_for_each_bound_that_is_too_low(shortage, cause, others):
    warning = warning_of(**shortage)
    shown = explain(warning)
    assert warning["cause"] == cause
    for text in warning["message"], f"{shown['message']} {shown['remedy']}":
        assert steps_in(text) == {cause, *others}
        assert ("kv-cache-budget" in text) == (cause == "kv_cache_budget")


@pytest.mark.parametrize(("name", "short"), [("memory_limit", SHORT), ("kv_cache_budget", "64MiB")])
def test_the_advised_size_is_the_least_that_gives_the_whole_context(name, short):
    [advised] = re.findall(r"raise --\S+ to (\d+)MiB", warning_of(**{name: short})["message"])
    assert warning_of(**{name: f"{advised}MiB"}) is None
    assert warning_of(**{name: f"{int(advised) - 1}MiB"}) is not None


def test_the_advised_share_of_a_gpu_is_the_least_that_gives_the_whole_context():
    message = warning_of(gpu_free=9 * GIB, gpu_memory_utilization=0.073)["message"]
    [advised] = re.findall(r"utilization to (0\.\d+)", message)
    assert warning_of(gpu_free=9 * GIB, gpu_memory_utilization=advised) is None
    assert warning_of(gpu_free=9 * GIB, gpu_memory_utilization=float(advised) - 0.01) is not None


def test_the_advised_length_ends_the_warning_and_int8_is_advised_only_to_those_without_it():
    message = warning_of(memory_limit=SHORT)["message"]
    [advised] = re.findall(r"--max-model-len (\d+)", message)
    assert warning_of(memory_limit=SHORT, max_model_len=advised) is None
    assert "int8" in message and "int8" not in warning_of(kv_cache_budget="16MiB", kv_cache_dtype="int8")["message"]


@pytest.fixture
def model(tmp_path):
    """Its whole context takes 2 GiB of cache."""
    config = {"model_type": "llama", "dtype": "bfloat16", "num_hidden_layers": 4, "max_position_embeddings": 2**20}
    config |= {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "vocab_size": 512}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


@pytest.mark.parametrize(
    ("cgroup", "limit", "table", "cause", "others"),
    [
        (None, "4g", "", "model_share", []),
        (None, "1g", "max-model-len = 1048576", "memory_limit", []),
        (GIB, None, "max-model-len = 1048576", "cgroup", []),
        (None, None, 'memory-limit = "1g"\nmax-model-len = 1048576', "model_memory_limit", []),
        (None, None, 'memory-limit = "1g"', "model_memory_limit", ["model_share"]),
        (None, "4g", 'kv-cache-budget = "64MiB"', "kv_cache_budget", []),
    ],
)
def test_a_model_among_several_names_what_its_share_came_from(monkeypatch, model, cgroup, limit, table, cause, others):
    monkeypatch.setattr(planner, "measure_memory", lambda: FreeMemory(64 * GIB, cgroup))
    planned = planned_model(model, limit, table)
    # The worker finds more memory free than the planner did, and its settings alone tell it the cause.
    spec = read_spec(model)
    in_worker = plan_memory(as_the_worker_gets(planned.settings), spec, 1, 128 * GIB)
    for warning in capped(planned.plan), capped(in_worker):
        assert (warning["cause"], steps_in(warning["message"])) == (cause, {cause, *others})


def test_the_length_that_is_advised_for_a_models_table_gives_it_the_whole_context(monkeypatch, model):
    monkeypatch.setattr(planner, "measure_memory", lambda: FreeMemory(64 * GIB))
    [line] = re.findall(r"max-model-len = \d+", capped(planned_model(model, "4g", "").plan)["message"])
    assert planned_model(model, "4g", line).plan.max_model_len == 2**20


def planned_model(model, limit, table):
    """Of the first of two models, which has `table` as its own settings."""
    (path := model / "models.toml").write_text(f'[a]\nmodel = "{model}"\n{table}\n[b]\nmodel = "{model}"\n')
    settings = Settings(models=str(path), memory_limit=limit, device="cpu", threads=1)
    return planner.ModelPlanner(settings, read_models_file(settings)).models["a"]


def test_octavo_plan_names_the_cause(monkeypatch, capsys, model):
    monkeypatch.setattr(plan_command, "measure_memory", lambda: FreeMemory(64 * GIB, cgroup=GIB))
    settings = Settings(model=str(model), device="cpu", memory_limit="8g")
    with capture_logs():
        plan_command.run_plan(settings, as_json=True)
        assert json.loads(capsys.readouterr().out)["capped_by"] == "cgroup"
        plan_command.run_plan(settings, as_json=False)
    assert "capped from 1,048,576 by the container's memory limit" in " ".join(capsys.readouterr().out.split())
