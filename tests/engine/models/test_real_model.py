"""SmolLM2 through the whole engine: against transformers, and against itself under every kind of load."""

import pytest
import torch
from transformers import AutoTokenizer

from engine.kernels.cpu import _native
from server.startup.hub import fetch_model
from tests.engine.harness import engine_with_blocks, generate, load_oracle, make_engine, one_by_one, worst_error

TEXT = (
    "The lighthouse keeper wrote down the weather every morning: wind, cloud, and the height of the swell. "
    "Ships passed far out, and few of their crews ever thought of him. In winter the supply boat came late, "
    "so he counted his tins, mended the nets, and read the same three books until their spines gave way. "
)


@pytest.fixture(scope="module")
def folder():
    return fetch_model("HuggingFaceTB/SmolLM2-135M-Instruct", weights=True)


@pytest.fixture(scope="module")
def story(folder):
    return AutoTokenizer.from_pretrained(folder).encode(TEXT * 5)


@pytest.fixture(scope="module")
def requests(story):
    sampled = {"temperature": 0.9, "top_p": 0.9}
    asks = [
        (story[:270], {}),
        (story[:1], sampled | {"seed": 1}),
        (story[:90], sampled | {"seed": 2, "n": 2, "repetition_penalty": 1.2}),
        (story[7:38], {"prompt_logprobs": 1}),
        (story[20:80], {"temperature": 1.3, "top_k": 30, "seed": 3, "frequency_penalty": 0.5}),
    ]
    return [(prompt, {"max_tokens": 12, "logprobs": 3} | fields) for prompt, fields in asks]


@pytest.fixture(scope="module")
def alone(folder, requests):
    """Each request on an empty cache."""
    engine = make_engine(folder, speculative="off")
    replies = []
    for request in requests:
        replies += generate(engine, [request])
        while engine.pool.cached:
            engine.pool._free.append(engine.pool.index.evict())
    assert not any(reply.cached_tokens for reply in replies)
    return replies


@pytest.mark.parametrize("settings", [{}, {"kernels": "reference"}])
def test_float32_logprobs_are_within_0_002_of_transformers(folder, story, settings):
    engine, oracle = make_engine(folder, dtype="float32", max_num_batched_tokens=200, **settings), load_oracle(folder)
    prompts = [story[:260], story[5:6]]
    replies = generate(engine, [(p, {"max_tokens": 4, "logprobs": 5, "prompt_logprobs": 5}) for p in prompts])
    for prompt, reply in zip(prompts, replies, strict=True):
        assert len(reply.prompt_logprobs) == len(prompt) - 1
        assert worst_error(oracle, prompt, reply) < 0.002


@pytest.mark.skipif("avx2" not in _native.instruction_sets(), reason="only AVX2 multiplies 16-bit integers")
def test_16_bit_integers_are_closer_to_float32_than_transformers_is_in_bfloat16(folder, story):
    def theirs(model):
        with torch.no_grad():
            rows = model(torch.tensor([prompt])).logits[0, :-1].float().log_softmax(-1)
        return rows[range(len(rows)), prompt[1:]]

    def ours(dtype):
        engine = make_engine(folder, kernels="avx2", dtype=dtype)
        [reply] = generate(engine, [(prompt, {"max_tokens": 1, "prompt_logprobs": 0})])
        return torch.tensor([logprob.value for logprob in reply.prompt_logprobs])

    prompt, oracle = story[:48], load_oracle(folder)
    exact, rounded, integers = theirs(oracle), theirs(oracle.bfloat16()), ours("auto")
    assert (integers - exact).norm() < (rounded - exact).norm() / 2
    assert not torch.equal(integers, ours("bfloat16"))


def test_a_batch_and_then_a_warm_cache_give_the_same_bits(folder, requests, alone):
    engine = make_engine(folder)
    assert generate(engine, requests) == alone
    warm = one_by_one(engine, requests)
    assert warm == alone
    assert warm[0].cached_tokens == 256
    assert engine.stats().attention_launches["gather"] == 0
    assert engine.stats().slabs > 1


def test_preemption_small_chunks_and_one_thread_give_the_same_bits(folder, requests, alone):
    engine = engine_with_blocks(folder, 11, max_num_batched_tokens=37, threads=1)
    assert generate(engine, requests) == alone
    assert engine.stats().preemptions > 0
