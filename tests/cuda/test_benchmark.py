"""The benchmarks of `make test-gpu`, at toy shapes, and the figures with which they compare."""

import pytest
import torch
from msgspec.structs import replace

from benchmarks.gpu import kernels, loads, models
from benchmarks.gpu.costs import decode_bytes, prompt_operations, used_experts
from benchmarks.gpu.kernel_cases import TINY
from benchmarks.gpu.shapes import published_spec
from benchmarks.gpu.timing import Meter
from benchmarks.random_checkpoint import FLOATS, STORED_FORMATS, RandomCheckpoint, RandomMatrices
from benchmarks.random_model import random_engine
from engine.kernels.interface import Routing
from engine.models.parameter_count import weight_bytes
from engine.models.precision import Precision

Q4_K = STORED_FORMATS["q4_k"]


def test_every_kernel_is_timed_beside_its_peers(card):
    bench = kernels.Bench(Meter(card), RandomMatrices())
    figures = {name: case(bench) for name, case in kernels.cases(TINY._replace(rows=(1,)), timed=True).items()}
    assert {"matrix in Q4_K, 1 row", "cuBLAS, 1 row", "torch's 4-bit product, 1 row"} < set(figures)
    assert all(each["bandwidth_share"] > 0 for each in figures.values())


@pytest.mark.parametrize(("shape", "source"), [("qwen3.5-9b", "mtp"), ("qwen3-30b-a3b", "ngram")])
def test_every_load_runs_and_a_random_model_accepts_nearly_all_its_drafts(card, shape, source):
    """The loads only send messages, so the CPU's kernels can stand in for the interpreter, which is far slower."""
    spec = replace(published_spec(shape, tiny=True), vocab_size=5000)
    engine = random_engine(
        spec, Q4_K, device="cpu", threads=1, max_model_len=256, speculative=source, speculative_tokens=3
    )
    lengths = loads.Lengths(users=3, question=8, reply=12, prompt=40, rounds=1)
    started = models.Started(
        loads=loads.Loads(engine, spec, Q4_K, Meter(card), lengths),
        card=card,
        weight_bytes=1,
        is_quantized=True,
        announced={},
        late_kernels=[],
    )
    figures = {name: case(started) for name, case in models.cases(mtp=False, check=False).items()}
    drafted = figures["speculation, n-grams"]
    assert drafted["accepted"] > 0.8 * drafted["drafts"] and drafted["tokens_in_a_step"] > 2
    assert figures["one user"]["goal"].startswith("75%" if shape == "qwen3.5-9b" else "50%")
    assert not engine.busy


def test_a_start_on_a_slower_path_is_a_failure(unchecked, monkeypatch):
    monkeypatch.setattr("engine.startup.gpu.warm_up", lambda *_, **__: None)
    with pytest.raises(RuntimeError, match="Attention copies keys and values"):
        models.start_engine(published_spec("qwen3-30b-a3b", tiny=True), FLOATS, attention="gather")


def test_random_tokens_choose_as_many_experts_as_the_costs_assume():
    spec = published_spec("qwen3-30b-a3b")
    checkpoint = RandomCheckpoint(spec, Q4_K, pinned=False)
    rows = checkpoint.matrix("model.embed_tokens.weight", 32, 2048).widened(torch.float32)
    chosen = (rows @ checkpoint.floats("router", 128, 2048).T).topk(8).indices
    assert len(chosen.unique()) == pytest.approx(used_experts(Routing(128, 8), rows=32), rel=0.08)


@pytest.mark.parametrize(
    ("shape", "parameters", "active"),
    [("qwen3.5-9b", 8_953_803_264, 7.94e9), ("qwen3-30b-a3b", 30_532_122_624, 3.04e9)],
)
def test_the_timed_shapes_have_the_published_numbers_of_parameters(shape, parameters, active):
    """Those that are active leave out the embeddings, of which a token reads one row."""
    spec = published_spec(shape)
    assert weight_bytes(spec, Precision("float32")) == 4 * parameters
    assert decode_bytes(spec, FLOATS, rows=1, history=0) == pytest.approx(2 * active, rel=0.01)
    in_layers = active - spec.vocab_size * spec.hidden_size
    assert prompt_operations(spec, tokens=1) == pytest.approx(2 * in_layers, rel=0.03)


@pytest.mark.parametrize(("gib", "layers"), [(78, 48), (23, 8), (7, 4)])
def test_a_smaller_card_gets_fewer_layers(gib, layers):
    assert models.fitting_layers("qwen3-30b-a3b", FLOATS, gib << 30) == layers


@pytest.mark.parametrize(("share", "verdict"), [(0.749, "75% MISSED"), (0.75, "75% met")])
def test_a_goal_is_met_from_its_own_value_up(share, verdict):
    assert loads.against_goal(share, 0.75) == {"goal": verdict}
