"""A model that is cut into stages, each with a back end and a storage of its own, gives the bits of the whole."""

import random
from functools import partial

import pytest
import torch

from cache.layout import AttentionKind, lay_out
from tests.e2e.live import wait_until
from tests.engine.adapters import save_adapter, with_adapters
from tests.engine.draft_heads import LastLayerOracle, QwenOracle
from tests.engine.families import family_model
from tests.engine.harness import VOCABULARY, generate, make_engine
from tests.engine.startup.specs import cut_on_cpu
from tests.engine.towers import ImageModel, picture_file

SETTINGS = {"max_model_len": 160, "max_num_batched_tokens": 40, "speculative_tokens": 3, "threads": 1}
# Replies keep to three tokens, so that drafts are sometimes right.
FIELDS = {"max_tokens": 24, "logprobs": 2, "temperature": 1.0, "logit_bias": dict.fromkeys([11, 12, 13], 15.0)}


def words(count):
    return random.Random(count).choices(range(3, 200), k=count)


REQUESTS = [
    (words(1), FIELDS | {"seed": 1}),
    (words(27), FIELDS | {"seed": 2, "n": 3}),
    (words(55), FIELDS | {"seed": 3, "prompt_logprobs": 1}),
    (words(90), FIELDS | {"seed": 4}),
    (words(120), FIELDS | {"seed": 5}),
]


def stages_of(engine):
    pipeline = engine.executor
    return [pipeline.first, *(link.server.stage for link in pipeline.later.links.values())]


@pytest.fixture
def cut_before(monkeypatch):
    """Has every engine from then on begin a further stage at each of these layers."""
    return partial(cut_on_cpu, monkeypatch)


@pytest.fixture
def check_cut(cut_before):
    """Compares a whole model with a cut one, in pools that are too small for all the requests, and after a prefix hit.

    It returns the statistics of both for one request alone, whose steps do not depend on the number of stages.
    """

    def tight_engine(make, plan):
        blocks = plan.layout.peak_blocks(plan.max_model_len) + 2
        return make(kv_cache_budget=plan.reserve_bytes + blocks * plan.layout.block_bytes)

    def check(make, cuts, requests=REQUESTS):
        alone = make()
        generate(alone, requests[-1:])
        expected = generate(tight_engine(make, alone.plan), requests)
        assert all(reply.finish == "length" for reply in expected)

        cut_before(*cuts)
        roomy = make()
        cut = tight_engine(make, roomy.plan)
        assert len({id(stage.backend) for stage in stages_of(cut)}) == len(cuts) + 1
        assert generate(cut, requests) == expected
        assert cut.stats().preemptions > 0
        assert 0 < cut.stats().accepted_draft_tokens < cut.stats().draft_tokens

        generate(roomy, requests[-1:])
        cut_stats = roomy.stats()
        [again] = generate(roomy, requests[-1:])
        assert again == expected[-1] and again.cached_tokens > 0
        return alone.stats(), cut_stats

    return check


def assert_same_drafts(whole, cut):
    """Drafts change no token, so only their counts can show that they were the same."""
    assert whole.accepted_draft_tokens > 0
    assert (cut.draft_tokens, cut.accepted_draft_tokens) == (whole.draft_tokens, whole.accepted_draft_tokens)


@pytest.mark.parametrize(
    ("family", "config", "cuts"),
    [
        pytest.param("llama", {"dtype": torch.bfloat16}, [1], id="dense"),
        pytest.param("qwen2", {}, [1, 2], id="tied embeddings in three stages"),
        pytest.param("gemma3", {}, [2], id="sliding"),
        pytest.param("lfm2", {}, [1], id="convolutions"),
        pytest.param("qwen3_5", {}, [1], id="recurrent"),
        pytest.param("qwen3_moe", {}, [2], id="experts"),
        pytest.param("nemotron_h", {}, [5], id="a last stage without a mixer"),
        pytest.param("gemma4", {"num_kv_shared_layers": 2}, [2], id="layer inputs and shared keys"),
    ],
)
def test_a_cut_changes_no_bit(tmp_path, check_cut, family, config, cuts):
    family_model(tmp_path, family, **config)
    whole, cut = check_cut(partial(make_engine, tmp_path, **SETTINGS), cuts)
    assert cut.attention_launches == whole.attention_launches


@pytest.mark.parametrize("state", ["recurrent", "rolling"])
def test_a_cut_changes_no_bit_and_no_draft_of_an_mtp_head(tmp_path, check_cut, state):
    if state == "recurrent":
        QwenOracle(tmp_path)
    else:
        LastLayerOracle(tmp_path, family_model(tmp_path, "deepseek_v3"))
    assert_same_drafts(*check_cut(partial(make_engine, tmp_path, speculative="mtp", **SETTINGS), [2]))


def test_a_cut_changes_no_bit_and_no_draft_of_a_draft_model(tmp_path, check_cut):
    family_model(tmp_path / "target", "llama")
    family_model(tmp_path / "draft", "llama", num_hidden_layers=1, seed=1)
    make = partial(make_engine, tmp_path / "target", speculative=str(tmp_path / "draft"), **SETTINGS)
    assert_same_drafts(*check_cut(make, [1]))


def test_a_cut_changes_no_bit_with_adapters(tmp_path, check_cut):
    base = family_model(tmp_path, "llama")
    save_adapter(base, tmp_path / "a")
    save_adapter(base, tmp_path / "b", seed=2)
    requests = [(prompt, fields | {"adapter": i % 3 - 1}) for i, (prompt, fields) in enumerate(REQUESTS)]
    fit = with_adapters(tmp_path / "a", tmp_path / "b")
    check_cut(partial(make_engine, tmp_path, fit=fit, **SETTINGS), [1], requests)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4"])
def test_a_cut_changes_no_bit_with_images(tmp_path, check_cut, family):
    """Qwen's features are added on both sides of the cut, and Gemma's image tokens have layer inputs of their own."""
    model = ImageModel(tmp_path, family)
    with_images = [
        model.request(words(length), picture_file(length, 90, 41), words(9), seed=length, **FIELDS)
        for length in (5, 40, 60)
    ]
    check_cut(partial(model.engine, **SETTINGS), [1], REQUESTS + with_images)


def test_each_stage_holds_only_its_own_weights_and_its_own_part_of_a_block(tmp_path, cut_before):
    family_model(tmp_path, "llama")
    whole = make_engine(tmp_path, **SETTINGS)
    cut_before(1)
    first, last = stages_of(make_engine(tmp_path, **SETTINGS))
    layer_bytes = 32 * 2 * 2 * 18 * 4  # tokens, keys and values, heads, their size, and float32
    assert [first.storage.block_bytes, last.storage.block_bytes] == [layer_bytes, 2 * layer_bytes]
    assert first.backend.arena.used_bytes + last.backend.arena.used_bytes == whole.backend.arena.used_bytes
    assert first.backend.arena.used_bytes > 4 * VOCABULARY * 52


def test_every_stages_part_of_a_block_comes_back_from_disk(tmp_path, cut_before):
    family_model(tmp_path / "model", "qwen3_5")
    cut_before(1)
    make = partial(make_engine, tmp_path / "model", data_dir=str(tmp_path), disk_cache_budget=1 << 30, **SETTINGS)
    first = make()
    cold = generate(first, REQUESTS[-1:])
    wait_until(lambda: not first.stats().disk_pending_blocks, "the writer")
    warm = generate(make(), REQUESTS[-1:])
    assert warm == cold and warm[0].cached_tokens > 0


def test_the_stage_with_the_least_room_decides_whether_the_pool_grows(tmp_path, cut_before):
    family_model(tmp_path, "llama")
    cut_before(1)
    engine = make_engine(tmp_path, **SETTINGS)
    roomy, tight = (stage.storage for stage in stages_of(engine))
    has_room = [True, False, True]
    tight._may_grow = lambda committed, more: has_room.pop(0)
    assert [engine.executor.storage.grow(3, insist=False) for _ in range(3)] == [True, False, True]
    assert len(roomy.blocks) == len(tight.blocks) == 6


def test_groups_are_interleaved_so_that_half_the_layers_need_half_a_block():
    sliding, full = AttentionKind(64, window=40), AttentionKind(64)
    layout = lay_out([sliding, sliding, full] * 2, context=4096, step_tokens=32).interleaved()
    assert [group.layers for group in layout.groups] == [(0, 3), (1, 4), (2, 5)]
    assert layout.only(range(3)).block_bytes == layout.only(range(3, 6)).block_bytes == layout.block_bytes // 2
