"""One answer, whatever the load: with quantized weights, a request gets the same tokens and logprobs, bit for bit.

Under the interpreter the models are tiny, and in float16. On a GPU they have published widths, and are in bfloat16.
"""

import dataclasses
import random
from functools import partial
from typing import NamedTuple

import pytest
import torch

from engine.models.placement import Placement, StagePlacement
from engine.startup import device_choice
from tests.cuda.budget.models import DENSE, EXPERTS, HYBRID
from tests.cuda.filled_models import write_random_model
from tests.cuda.ordered_dot import ordered_dot
from tests.engine.draft_heads import QwenOracle
from tests.engine.gguf_files import convert, source_model, write_gguf
from tests.engine.harness import generate, make_engine, one_by_one


class Load(NamedTuple):
    """The requests, and the crowded engine's limits."""

    dtype: str
    prompts: list[int]  # their lengths. The first two end just short of half the context, and their replies beyond it.
    replies: list[int]  # likewise
    context: int
    sequences: int
    step_tokens: int
    drafts: int


ON_A_GPU = Load(
    dtype="bfloat16",
    prompts=[2046, 2047, 3900, 700, 257, 128, *range(1, 71)],
    replies=[160, 160, *[24] * 74],
    context=4096,
    sequences=64,
    step_tokens=333,
    drafts=3,
)
INTERPRETED = Load(dtype="float16", prompts=[30, 31], replies=[5, 5], context=64, sequences=2, step_tokens=27, drafts=2)
LOAD = ON_A_GPU if torch.cuda.is_available() else INTERPRETED

TINY = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
TINY_DELTA = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_value_head_dim": 32}
TINY_DELTA["rope_parameters"] = {"rope_type": "default", "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}


def tiny_model(folder, name, layers):
    if name == "hybrid":
        model = source_model(folder, "qwen3_5", **TINY, **TINY_DELTA)
        metadata, tensors = QwenOracle(folder, model=model).as_gguf()
    elif name == "experts":
        metadata, tensors = convert(
            source_model(folder, "qwen3_moe", **TINY, num_hidden_layers=layers, moe_intermediate_size=32)
        )
    else:
        metadata, tensors = convert(source_model(folder, "qwen3", **TINY, num_hidden_layers=layers))
    [path] = write_gguf(folder / "tiny.gguf", metadata, tensors, lambda name: "Q8_0" if "down" in name else "Q4_1")
    return path


@pytest.fixture
def write_model(card, tmp_path, monkeypatch, unchecked):
    """Gives a function that writes a model's file. On a GPU it has two layers, and otherwise those asked for."""
    if card.interpreted:
        monkeypatch.setattr("engine.startup.gpu.warm_up", lambda *_: None)
        with ordered_dot():
            yield partial(tiny_model, tmp_path)
    else:
        published = {"dense": DENSE, "experts": EXPERTS, "hybrid": HYBRID}
        yield lambda name, layers: write_random_model(tmp_path, published[name], 2)
        for path in tmp_path.glob("*.gguf"):
            path.unlink()  # it has gigabytes


def make_requests():
    """Returns greedy and sampled ones, each biased to the tokens that its prompt ends in, so drafts can be right."""
    requests = []
    for number, (length, reply) in enumerate(zip(LOAD.prompts, LOAD.replies, strict=True)):
        first, second = 3 + 2 * number, 4 + 2 * number
        prompt = [*random.Random(number).choices(range(200, 250), k=length), *[first, first, second] * 3][-length:]
        fields = {"max_tokens": reply, "logprobs": 5, "logit_bias": {first: 20, second: 19}, "seed": number}
        if number % 2:
            fields |= {"temperature": 1.0, "top_p": 0.95, "prompt_logprobs": 1}
        requests.append((prompt, fields))
    return requests


@pytest.mark.parametrize(("name", "speculative"), [("dense", "ngram"), ("experts", "ngram"), ("hybrid", "mtp")])
def test_batching_caching_chunking_preemption_and_speculation_change_no_bit(write_model, name, speculative):
    require_one_answer(write_model(name, layers=1), speculative)


@pytest.mark.parametrize("split", ["with the CPU", "over two cards"])
def test_no_load_changes_a_bit_of_a_split_model(write_model, card, monkeypatch, split):
    """The CPU has a whole layer, and the other layer's experts. Two stages share a real GPU that is the only one."""
    stages = StagePlacement(0, 1, "cpu", threads=2), StagePlacement(1, 2, "cuda", threads=2, cpu_experts=(1,))
    if split == "over two cards":
        second = 1 if card.interpreted else min(1, torch.cuda.device_count() - 1)
        stages = StagePlacement(0, 1, "cuda"), StagePlacement(1, 2, "cuda", gpu=second)
    if card.interpreted:
        cards = [card, dataclasses.replace(card, device=torch.device("cpu", 1))]
        monkeypatch.setattr("engine.startup.building.find_cards", lambda **_: cards)
    monkeypatch.setattr(device_choice, "plans_on_gpus", lambda planner: [planner.plan(Placement(stages))])
    monkeypatch.setattr(device_choice, "plans_beside_cpu", lambda _: [])
    require_one_answer(write_model("experts" if split == "with the CPU" else "dense", layers=2), "ngram")


def require_one_answer(path, speculative):
    settings = {"device": "cuda", "dtype": LOAD.dtype, "max_model_len": LOAD.context, "max_num_seqs": LOAD.sequences}
    requests = make_requests()

    plain = make_engine(path, speculative="off", max_num_batched_tokens=LOAD.context, **settings)
    alone = one_by_one(plain, requests)
    assert plain.plan.gpu
    for reply, length in zip(alone, LOAD.replies, strict=True):
        assert len(reply.logprobs) == length and not reply.cached_tokens, reply.error
        assert len({value for _, value in reply.logprobs[-1].top}) > 1, "even logits would be equal under any load"

    # The keys and values of this prompt's last tokens were cached by decodes. Its reply is the rest of the first one.
    prompt, fields = requests[0]
    [rest] = generate(plain, [(prompt + alone[0].tokens[:-2], fields | {"max_tokens": 2})])
    assert rest.cached_tokens > 0
    assert rest.logprobs == alone[0].logprobs[-2:]

    if len(requests) > 2:  # in wider batches than the crowded engine has room for
        plain.pool.drop_cached()
        assert generate(plain, requests) == alone
    del plain

    settings |= {"speculative": speculative, "speculative_tokens": LOAD.drafts}
    settings["max_num_batched_tokens"] = LOAD.step_tokens
    plan = make_engine(path, **settings).plan
    blocks = int(2.03 * plan.layout.peak_blocks(LOAD.context // 2))  # the first two requests can start, but not end
    budget = max(device.reserve_bytes + blocks * device.block_bytes for device in plan.devices)
    crowded = make_engine(path, kv_cache_budget=budget, **settings)
    assert generate(crowded, requests) == alone
    stats = crowded.stats()
    assert stats.preemptions > 0
    assert 0 < stats.accepted_draft_tokens < stats.draft_tokens
