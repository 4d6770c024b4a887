import pytest
import torch
from structlog.testing import capture_logs

from config.errors import StartupError
from config.settings import Settings
from engine.core import Engine
from engine.kernels.batch import Batch
from engine.kernels.cuda.attention import PagedAttention
from engine.kernels.cuda.backend import CudaBackend
from engine.kernels.cuda.card import Card
from engine.kernels.cuda.matrices.linear import CudaLinear
from engine.messages import GeneratorModel, Start
from engine.models.reading import read_spec
from engine.startup import gpu
from tests.cuda.engines import SMALL_STEPS, TINY, cuda_engine
from tests.engine.harness import generate, random_model, worst_error

LEAST = {"max_num_seqs": 1, "max_num_batched_tokens": 4}
GIB = 2**30


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return folder, random_model(folder, **TINY)


def started(model, **settings):
    """An engine that has given a right answer, and its log."""
    with capture_logs() as log:
        engine = cuda_engine(model[0], **LEAST | settings)
    [reply] = generate(engine, [([5, 6], {"max_tokens": 2, "logprobs": 1})])
    assert worst_error(model[1], [5, 6], reply) < 1e-3
    return engine, {event["event"]: event for event in log}


def skip_checks(monkeypatch, *names):
    for name in names:
        monkeypatch.setattr(f"engine.startup.self_check.check_{name}", lambda *_: None)


def test_sound_kernels_pass_the_self_check_and_are_called_untested(model):
    engine, log = started(model, dtype="float32")
    assert "slower_path" not in log and engine.backend.buckets == [1] and engine.backend.fused
    assert log["backend_ready"]["backend"] == "cuda" and "untested on a GPU" in log["backend_ready"]["message"]
    assert not log["backend_ready"]["exact"] and "cuBLAS" in log["backend_ready"]["message"]


def test_graphs_that_replay_stale_positions_are_given_up(model, monkeypatch):
    skip_checks(monkeypatch, "kernels", "attention")
    bind = PagedAttention.bind

    def stale(self, batch, rows=None, layers=()):
        if rows:
            batch = Batch([span._replace(start=0) for span in batch.spans], batch.storage)
        bind(self, batch, rows, layers)

    monkeypatch.setattr(PagedAttention, "bind", stale)
    engine, log = started(model)
    assert log["slower_path"]["path"] == "no_graphs" and engine.backend.fused and not engine.backend.buckets


def test_wrong_attention_falls_back_to_gather(model, monkeypatch):
    monkeypatch.setattr("engine.startup.self_check.check_rows", lambda *_: None)
    attention = PagedAttention.attention
    monkeypatch.setattr(PagedAttention, "attention", lambda *arguments: attention(*arguments) * 1.02)
    engine, log = started(model)
    assert log["slower_path"]["path"] == "gather" and "self-check" in log["slower_path"]["message"]
    assert engine.backend.name == "cuda" and engine.stats().attention_launches == {"fused": 0, "gather": 2}


def fail(kind, *words):
    def raising(*_, **__):
        raise kind(*words)

    return raising


@pytest.mark.usefixtures("unchecked")
def test_graphs_that_cannot_be_captured_are_given_up(model, monkeypatch):
    monkeypatch.setattr("engine.kernels.cuda.backend.capture_for", lambda _: fail(RuntimeError, "not permitted"))
    engine, log = started(model)
    assert "not permitted" in log["slower_path"]["message"] and engine.backend.fused and not engine.backend.buckets


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        (lambda rows: rows * torch.nan, "differs from the reference"),
        (fail(RuntimeError, "no C compiler"), "C compiler"),
    ],
)
def test_other_wrong_kernels_fall_back_to_the_cpu(model, monkeypatch, fault, told):
    multiply = CudaLinear.__call__
    monkeypatch.setattr(CudaLinear, "__call__", lambda *arguments: fault(multiply(*arguments)))
    with capture_logs() as log:
        engine = cuda_engine(model[0], **LEAST)
    assert engine.backend.name != "cuda" and engine.workloads.machine.gpus == ()
    assert [told in event["message"] for event in log if event.get("path") == "cpu"] == [True]


@pytest.mark.usefixtures("unchecked")
def test_a_budget_below_the_workspace_warns_of_zero_blocks_and_still_serves(model):
    engine, log = started(model, kv_cache_budget=8192)
    workspace = engine.backend._paged.workspace
    assert log["kv_budget_zero_blocks"]["reserve_bytes"] == workspace.numel() * workspace.element_size()
    assert engine.plan.layout.block_bytes < 8192 and engine.pool.capacity is None


@pytest.mark.usefixtures("unchecked")
def test_auto_takes_what_the_profiling_step_leaves_and_a_successor_keeps_to_it(model, monkeypatch):
    free, profile = [20 * GIB], gpu.warm_up
    monkeypatch.setattr(Card, "free_bytes", lambda _: free[-1])
    monkeypatch.setattr(gpu, "warm_up", lambda *all: free.append(free[-1] - 3 * GIB) or profile(*all))
    first = cuda_engine(model[0], **LEAST)
    assert first.plan.budget.budget_bytes - first.plan.reserve_bytes == 15.75 * GIB  # less 5% of 20, and 256 MiB

    settings, spec = Settings(device="cuda", paged_slab_blocks="7", **SMALL_STEPS | LEAST), read_spec(model[0])
    start = Start({}, GeneratorModel(spec, str(model[0]), spec.vocab_size), machine=first.workloads.machine)
    assert Engine(settings, start).cache_fields() == first.cache_fields() and len(free) == 3
    monkeypatch.setattr("engine.startup.self_check.check_kernels", lambda *_: "wrong")
    with pytest.raises(StartupError, match="no longer passes"):
        Engine(settings, start)


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize(("error", "told"), [(torch.OutOfMemoryError, "ran out of memory"), (OSError, "OSError")])
def test_a_failure_while_loading_stops_cuda_and_sends_auto_to_the_cpu(model, card, monkeypatch, error, told):
    monkeypatch.setattr(CudaBackend, "linear", fail(error))
    monkeypatch.setattr("engine.startup.building.find_cards", lambda may_interpret: [card])
    with pytest.raises(StartupError, match=f"device is cuda, but .*{told}"):
        cuda_engine(model[0], **LEAST)
    with capture_logs() as log:
        assert cuda_engine(model[0], device="auto").backend.name != "cuda"
    assert [told in event["message"] for event in log if event.get("path") == "cpu"] == [True]


@pytest.mark.usefixtures("unchecked")
def test_a_failed_step_ends_the_worker_only_if_the_device_is_broken(model, monkeypatch):
    broken = []
    monkeypatch.setattr(Card, "wait", lambda _: broken and fail(RuntimeError, "illegal memory access")())
    engine, request = cuda_engine(model[0], **LEAST), ([5], {"max_tokens": 1})
    monkeypatch.setattr(CudaBackend, "rotation", fail(torch.OutOfMemoryError))
    assert "step failed" in generate(engine, [request])[0].error
    broken.append(True)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        generate(engine, [request])
