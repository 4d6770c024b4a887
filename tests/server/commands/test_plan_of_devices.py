"""What `octavo plan` and the statistics show of a model that is spread over devices, alone and among several."""

import json
from types import SimpleNamespace

import msgspec
import pytest
from structlog.testing import capture_logs

from config.machine import FreeMemory
from config.models_file import read_models_file
from config.settings import Settings
from engine.messages import Stats
from server.commands.plan_of_models import run_plan_of_models
from server.inference.reports import CacheStats
from server.registry.planner import ModelPlanner
from tests.engine.startup.published import GIB, cards, outline, placed, published, write_config
from tests.server.commands.plans import printed
from tests.server.fronts import byte_tokenizer


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Makes up the machine that the commands find."""

    def make(gpus, host=64 * GIB):
        for module in "server.commands.plan", "server.registry.planner":
            monkeypatch.setattr(f"{module}.probe_gpu", lambda _: gpus)
            monkeypatch.setattr(f"{module}.measure_memory", lambda: FreeMemory(host))

    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(total=1024 * GIB, free=1024 * GIB))
    return make


def folder_of(tmp_path, name, **changes):
    folder = write_config(tmp_path / name, name, **changes)
    byte_tokenizer().pretrained.save_pretrained(folder)
    return str(folder)


def lines(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_the_plan_shows_each_devices_part_and_why(tmp_path, capsys, machine):
    machine(cards(24, 12))
    model = folder_of(tmp_path, "Llama-3.3-70B")
    text = lines(printed(capsys, model, False))
    assert "It is placed so because the model needs 42.3 GiB and the 2 GPUs have 35.0 GiB available." in text
    assert {"cpu layers 0-13 with 2 threads", "cuda:0 layers 14-61", "cuda:1 layers 62-79"} <= set(text)
    assert {"Memory of cpu", "Memory of cuda:0", "Memory of cuda:1"} <= set(text)

    with capture_logs():
        report = json.loads(printed(capsys, model, True))
    placement = report["placement"]
    assert [(each["device"], each["layers"]) for each in placement["stages"]] == [
        ("cpu", 14),
        ("cuda:0", 48),
        ("cuda:1", 18),
    ]
    deciding = min(placement["devices"], key=lambda device: device["blocks"])
    assert (deciding["name"], report["device"]) == (placement["deciding_device"], "cuda")
    assert all(report[name] == deciding[name] for name in ("blocks", "block_bytes", "available_bytes", "parts"))


def test_the_plan_marks_the_device_that_has_no_room(tmp_path, capsys, machine):
    machine(cards(12, 12), host=4 * GIB)
    text = lines(printed(capsys, folder_of(tmp_path, "Llama-3.3-70B"), False))
    [lacking] = [place for place, line in enumerate(text) if line.endswith("this device has no room")]
    assert text.index("Memory of cpu") < lacking < text.index("Memory of cuda:0")


def test_the_statistics_have_the_placement_of_a_model_that_is_spread_and_of_no_other():
    spread, whole = (placed(published("Qwen3-30B-A3B"), cards(size))[0] for size in (12, 24))
    stats = CacheStats.of(spread.cache_fields(), Stats())
    assert [each["name"] for each in msgspec.to_builtins(stats)["placement"]["devices"]] == ["cuda:0", "cpu"]
    assert "placement" not in msgspec.to_builtins(CacheStats.of(whole.cache_fields(), Stats()))
    assert "placement" not in CacheStats.merged([stats, stats]).plan()


def test_a_model_among_several_has_a_share_of_each_device_and_its_worker_keeps_to_them(tmp_path, capsys, machine):
    machine(cards(12))
    large, small = folder_of(tmp_path, "Qwen3-30B-A3B"), folder_of(tmp_path, "Llama-3.3-70B", num_hidden_layers=1)
    (path := tmp_path / "models.toml").write_text(f'[large]\nmodel = "{large}"\n[small]\nmodel = "{small}"\n')
    settings = Settings(models=str(path), threads=8)
    planned = ModelPlanner(settings, read_models_file(settings)).models
    assert [list(each.shares) for each in planned.values()] == [["cuda:0", "cpu"], ["cuda:0"]]

    # The worker finds a second card and more memory than the planner did.
    own = Settings.from_wire(planned["large"].settings.to_wire())
    in_worker, _ = placed(published("Qwen3-30B-A3B"), cards(12, 80), host=512 * GIB, given=own)
    assert outline(in_worker) == outline(planned["large"].plan) == ([("cuda:0", 48)], 22)
    assert {each.name: each.available_bytes for each in in_worker.devices} == planned["large"].shares

    def shown(as_json):
        capsys.readouterr()
        with capture_logs():
            run_plan_of_models(settings, read_models_file(settings), as_json)
        return capsys.readouterr().out

    devices = json.loads(shown(as_json=True))["devices"]
    assert devices["cpu"]["shares_bytes"] == planned["large"].shares["cpu"] < 9 * GIB
    assert devices["cuda"]["shares_bytes"] > devices["cuda"]["available_bytes"]
    rows = [line.split()[:2] for line in lines(shown(as_json=False))[1:4]]
    assert rows[0] == ["large", "cuda"] and rows[1][0] == "cpu" and rows[2] == ["small", "cuda"]
