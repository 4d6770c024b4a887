"""Models that do not lie on one GPU alone: with experts or layers on the CPU, and in stages on several cards."""

import dataclasses

import pytest
import torch
from structlog.testing import capture_logs

from config.errors import StartupError
from config.settings import Settings
from engine.core import Engine
from engine.kernels.cpu.experts import CpuExperts
from engine.kernels.cuda import cpu_experts
from engine.kernels.cuda.card import Card
from engine.kernels.cuda.matrices.linear import CudaLinear
from engine.messages import GeneratorModel, Start
from engine.models.reading import read_spec
from engine.startup import gpu
from tests.cuda.engines import SMALL_STEPS, TINY, cuda_engine
from tests.cuda.two_devices import show_cards
from tests.e2e.live import wait_until
from tests.engine.adapters import save_adapter, with_adapters
from tests.engine.draft_heads import add_qwen_head, qwen_head
from tests.engine.families import FULL, family_model
from tests.engine.harness import generate, random_model, worst_error
from tests.engine.towers import ImageModel, picture_file

GIB = 2**30
TWO = TINY | {"num_hidden_layers": 2}
DELTA = TWO | {"layer_types": ["linear_attention", FULL], "linear_num_key_heads": 1, "linear_num_value_heads": 2}
FEW = {"max_num_seqs": 2, "max_num_batched_tokens": 8, "max_model_len": 64}
LEAST = FEW | {"max_num_seqs": 1, "max_num_batched_tokens": 4}
SCORED = {"max_tokens": 2, "logprobs": 2}
PROMPTS = [[11, 12, 13, 11, 12], [9, 8]]
MIXTURES = {
    "qwen3_5_moe": TINY | {"layer_types": [FULL]},  # a shared expert with a gate
    "deepseek_v3": {"num_hidden_layers": 1, "first_k_dense_replace": 0},  # one without, groups and a choice's bias
    "nemotron_h_latent": {"num_hidden_layers": 2, "hybrid_override_pattern": "*E"},
    "gpt_oss": TINY | {"layer_types": [FULL]},  # biases
    "gemma4_experts": {"num_hidden_layers": 1, "layer_types": [FULL]},  # a dense MLP beside them, and scales
}


@pytest.fixture
def quick(unchecked, two_devices, monkeypatch):
    monkeypatch.setattr(gpu, "warm_up", lambda *_: None)


@pytest.fixture
def cards(card, two_devices, monkeypatch):
    """Makes up cards. It takes what each has free, and returns that as a list that the test may change."""
    if not card.interpreted:
        pytest.skip("made-up cards need the interpreter")

    def make_up(*sizes):
        free = list(sizes)
        show_cards(monkeypatch, len(free))
        monkeypatch.setattr(Card, "free_bytes", lambda card: free[card.index])
        return free

    return make_up


@pytest.fixture
def two_cards(card, two_devices, monkeypatch):
    """On a real machine with one GPU, two stages share it."""
    if card.interpreted:
        show_cards(monkeypatch, 2)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dense")
    return folder, random_model(folder, **TWO)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    return folder, family_model(folder, "qwen3_moe", **TWO)


def check(engine, oracle, prompts=PROMPTS):
    for prompt, reply in zip(prompts, generate(engine, [(prompt, SCORED) for prompt in prompts]), strict=True):
        assert len(reply.tokens) == 2, reply.error
        assert worst_error(oracle, prompt, reply) < 2e-3


def started(folder, **settings):
    """An engine, and the one backend_ready event of its start, which must not have warned."""
    with capture_logs() as log:
        engine = cuda_engine(folder, **settings)
    assert [event["message"] for event in log if event["log_level"] == "warning"] == []
    [announced] = [event for event in log if event["event"] == "backend_ready"]
    return engine, announced


def places(engine):
    """Each stage's card or None, its layers, and those of them whose experts are on the CPU."""
    stages = engine.plan.placement.stages
    return [(each.gpu if each.device == "cuda" else None, list(each.layers), each.cpu_experts) for each in stages]


def just_enough(folder, cards):
    """The least that one card must have free to hold the whole model."""
    cards(GIB)
    return cuda_engine(folder, **LEAST).plan.memory_for(LEAST["max_model_len"])


@pytest.mark.usefixtures("quick")
@pytest.mark.parametrize("family", MIXTURES)
def test_every_kind_of_experts_on_the_cpu_matches_transformers(tmp_path, family):
    oracle = family_model(tmp_path, family, **MIXTURES[family])
    engine, announced = started(tmp_path, cpu_experts="all", **FEW)
    assert announced["cpu_expert_layers"] == 1
    check(engine, oracle)


@pytest.mark.usefixtures("quick")
def test_the_cpu_gets_no_padding_and_the_shared_expert_is_launched_before_the_host_waits(tmp_path, monkeypatch):
    family_model(tmp_path, "qwen3_5_moe", **MIXTURES["qwen3_5_moe"])
    engine = cuda_engine(tmp_path, cpu_experts="all", **FEW | {"max_num_seqs": 4})
    order = []

    def noting(owner, name, note):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, **named: order.append(note(*given)) or real(*given, **named))

    noting(cpu_experts._Transfers, "send", lambda *_: "send")
    noting(CudaLinear, "__call__", lambda *_: "matrix")
    noting(CpuExperts, "__call__", lambda _, x, logits: (len(x), bool(x.isfinite().all() and logits.isfinite().all())))
    generate(engine, [([5, 6, 7], {"max_tokens": 1})])  # padded to four rows

    first = order.index("send")
    assert order[first : first + 4] == ["send", "matrix", "matrix", (3, True)]


@pytest.mark.usefixtures("two_devices")
def test_the_self_check_finds_results_that_come_back_wrong_from_the_cpu(tmp_path, monkeypatch):
    family_model(tmp_path, "qwen3_moe", **TINY)
    monkeypatch.setattr(cpu_experts._Transfers, "send", lambda *_: None)
    with capture_logs() as log:
        engine = cuda_engine(tmp_path, cpu_experts="all", **LEAST)
    [warning] = [event["message"] for event in log if event["event"] == "slower_path"]
    assert "experts on the CPU" in warning and engine.plan.gpu is None
    assert [event["backend"] for event in log if event["event"] == "backend_ready"] == ["cpu"]


@pytest.mark.usefixtures("quick")
def test_experts_on_the_cpu_are_mapped_from_the_weight_cache(mixture, tmp_path):
    folder, oracle = mixture
    started(folder, cpu_experts=1, weight_cache=str(tmp_path), **LEAST)
    [written] = tmp_path.rglob("layer-*")
    stamp = written.stat().st_mtime_ns
    engine, _ = started(folder, cpu_experts=1, weight_cache=str(tmp_path), **LEAST)
    assert (written.name, written.stat().st_mtime_ns) == ("layer-0-experts", stamp)
    check(engine, oracle, PROMPTS[1:])


@pytest.mark.usefixtures("two_cards")
def test_two_stages_with_experts_on_the_cpu_and_a_head_pass_the_self_check_and_the_warm_up(tmp_path):
    oracle = family_model(tmp_path, "qwen3_5_moe", **DELTA)
    add_qwen_head(tmp_path, qwen_head(oracle))
    drafting = {"speculative": "mtp", "speculative_tokens": 1}
    engine, announced = started(tmp_path, pipeline_layers=(1, 1), cpu_experts="all", **LEAST | drafting)
    assert "for layer 1" in announced["message"] and "the experts of 2 layers" in announced["message"]
    [reply] = generate(engine, [(PROMPTS[1], SCORED | {"max_tokens": 3})])
    assert worst_error(oracle, PROMPTS[1], reply) < 2e-3 and engine.stats().draft_tokens


@pytest.mark.usefixtures("quick")
def test_two_cards_work_on_different_sequences_each_with_its_adapter(dense, tmp_path, cards, monkeypatch):
    folder, base = dense
    oracles = [save_adapter(base, tmp_path), base]
    cards(GIB, GIB)
    engine, announced = started(folder, pipeline_parallel_size=2, fit=with_adapters(tmp_path), **FEW)
    assert announced["gpus"] == [0, 1]
    batches = []
    forward = engine.executor.forward
    monkeypatch.setattr(engine.executor, "forward", lambda *given: batches.append(given[0]) or forward(*given))

    requests = [(prompt, SCORED | {"adapter": own}) for prompt, own in zip(PROMPTS, (0, -1), strict=True)]
    for (prompt, fields), reply in zip(requests, generate(engine, requests), strict=True):
        assert worst_error(oracles[fields["adapter"]], prompt, reply) < 2e-3
    assert [[span.adapter for span in spans] for spans in batches[1:]] == [[0], [-1]]


@pytest.mark.usefixtures("quick")
def test_a_launch_on_the_wrong_card_would_be_noticed(dense, cards, monkeypatch):
    cards(GIB, GIB)
    engine = cuda_engine(dense[0], pipeline_parallel_size=2, **LEAST)
    first, last = engine.executor.stages
    monkeypatch.setattr(last.backend, "current", first.backend.current)
    with capture_logs():
        [reply] = generate(engine, [(PROMPTS[1], SCORED)])
    assert "was launched on card 0" in reply.error


@pytest.mark.usefixtures("quick")
def test_an_image_passes_two_cards_of_which_neither_is_a_threads_first(tmp_path, cards):
    model = ImageModel(tmp_path, "qwen3_vl")
    prompt, fields = model.request([5, 6], picture_file(1, 40, 24), [7], max_tokens=1)
    cards(GIB // 2, 8 * GIB, 8 * GIB)
    engine = model.engine(device="cuda", pipeline_parallel_size=2, **SMALL_STEPS | {"max_num_seqs": 1})
    [reply] = generate(engine, [(prompt, fields)])
    assert [card for card, *_ in places(engine)] == [1, 2]
    assert worst_error(model.with_images(fields["images"]), prompt, reply) < 2e-3


@pytest.mark.usefixtures("quick")
def test_the_pool_grows_only_while_every_card_has_room(dense, cards):
    free = cards(GIB, GIB)
    storage = cuda_engine(dense[0], pipeline_parallel_size=2, **LEAST).executor.storage
    for full in (0, 1):
        free[full] = 0
        assert not storage.grow(1, insist=False)
        free[full] = GIB
        assert storage.grow(1, insist=False)


@pytest.mark.usefixtures("unchecked")
def test_a_prefix_on_disk_has_the_parts_of_both_stages(dense, tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "warm_up", lambda *_: None)
    settings = {"data_dir": str(tmp_path), "disk_cache_budget": 1 << 20, "max_num_batched_tokens": 32}
    replies = []
    for _ in range(2):
        engine = cuda_engine(dense[0], pipeline_layers=(1, 1), **FEW | settings)
        replies += generate(engine, [(list(range(3, 36)), SCORED | {"max_tokens": 1})])
        wait_until(lambda engine=engine: not engine.stats().disk_pending_blocks, "the writer")
    assert [reply.cached_tokens for reply in replies] == [0, 32] and replies[0] == replies[1]


@pytest.mark.usefixtures("quick")
@pytest.mark.parametrize(
    ("model", "further_cards", "expected"),
    [
        ("mixture", 0, [(0, [0, 1], (0,))]),
        ("dense", 0, [(None, [0], ()), (0, [1], ())]),
        ("dense", 1, [(0, [0], ()), (1, [1], ())]),
    ],
)
def test_auto_serves_a_model_that_is_just_too_large_for_a_card(
    request, tmp_path, cards, model, further_cards, expected
):
    folder, oracle = request.getfixturevalue(model)
    cards(*[just_enough(folder, cards) - 64] * (1 + further_cards))
    on_cpu = {} if further_cards else {"weight_cache": str(tmp_path)}  # which the GPU's part must not warn of
    engine, _ = started(folder, device="auto", **LEAST | on_cpu)
    assert places(engine) == expected
    check(engine, oracle, PROMPTS[:1])


@pytest.mark.usefixtures("quick")
def test_a_card_with_less_room_than_estimated_is_loaded_again_and_a_successor_follows(mixture, cards, monkeypatch):
    folder, oracle = mixture
    size = just_enough(folder, cards)
    device = cuda_engine(folder, **LEAST).plan.deciding
    estimated = device.parts_bytes - device.parts[-1].bytes + device.reserve_bytes  # all but the headroom
    free = cards(size)
    loads = []

    def warm_up(_settings, plan, _stages):
        """Takes 64 bytes more than was estimated."""
        loads.append(plan.placement.stages[0].cpu_experts)
        free[0] = size - (estimated - device.weight_bytes + plan.devices[0].weight_bytes) - 64

    monkeypatch.setattr(gpu, "warm_up", warm_up)
    first, announced = started(folder, device="auto", **LEAST)
    assert loads == [(), (0,)] and announced["cpu_expert_layers"] == 1 and first.plan.max_model_len == 64
    check(first, oracle, PROMPTS[1:])

    settings, spec = Settings(paged_slab_blocks="7", threads=2, **SMALL_STEPS | LEAST), read_spec(folder)
    start = Start({}, GeneratorModel(spec, str(folder), spec.vocab_size), machine=first.workloads.machine)
    cards(GIB)
    successor = Engine(settings, start)
    assert dataclasses.replace(successor.plan, reason=first.plan.reason) == first.plan and loads[2:] == [(0,)]
    monkeypatch.setattr("engine.startup.building.find_cards", lambda **_: [Card(torch.device("cuda", 1), "other", 2)])
    with pytest.raises(StartupError, match="cuda:0 is no longer there"):
        Engine(settings, start)


@pytest.mark.usefixtures("quick")
def test_a_card_that_runs_out_of_memory_leaves_the_model_to_a_roomier_placement(dense, cards, monkeypatch):
    def warm_up(_settings, plan, _stages):
        if plan.gpu.index == 0:
            raise torch.OutOfMemoryError

    cards(GIB, 2 * GIB)
    monkeypatch.setattr(gpu, "warm_up", warm_up)
    engine, _ = started(dense[0], device="auto", **LEAST)
    assert places(engine) == [(1, [0, 1], ())]
