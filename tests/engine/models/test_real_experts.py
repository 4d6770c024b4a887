"""A published mixture of experts against transformers: 2.7 GB to download, and about 12 GB of memory."""

from pathlib import Path

import pytest
from transformers import AutoTokenizer

from server.startup.hub import fetch_model
from tests.engine.harness import generate, load_oracle, make_engine, one_by_one, worst_error
from tests.engine.rounding import RoundingCheck

pytestmark = pytest.mark.slow

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROSE = Path(__file__).parents[3] / "benchmarks/prose.txt"
SETTINGS = {"max_model_len": 256, "max_num_batched_tokens": 48, "kv_cache_budget": "256MiB"}


@pytest.fixture(scope="module")
def folder():
    return fetch_model(GRANITE, weights=True)


@pytest.fixture(scope="module")
def oracle(folder):
    return load_oracle(folder)


@pytest.fixture(scope="module")
def tokenizer(folder):
    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def requests(tokenizer):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    chat = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_dict=False)
    prose = tokenizer.encode(PROSE.read_text("utf-8"))[:40]
    fields = {"logprobs": 5, "prompt_logprobs": 5}
    return [(chat, fields | {"max_tokens": 10}), (prose, fields | {"max_tokens": 30})]


def test_float32_logprobs_are_within_0_002_of_transformers(folder, oracle, requests):
    replies = generate(make_engine(folder, dtype="float32", **SETTINGS), requests)
    for (prompt, _), reply in zip(requests, replies, strict=True):
        assert worst_error(oracle, prompt, reply) < 0.002


def test_the_default_dtypes_error_is_within_a_multiple_of_transformers_own_in_bfloat16(folder, oracle, requests):
    RoundingCheck(oracle, requests).hold(make_engine(folder, **SETTINGS))


def test_it_answers_a_question_with_the_same_bits_alone_and_in_a_batch(folder, tokenizer, requests):
    engine = make_engine(folder, **SETTINGS)
    together = generate(engine, requests)
    assert "Paris" in tokenizer.decode(together[0].tokens)
    assert one_by_one(engine, requests) == together
