"""What the interpreter is too slow for: every family, real sizes, and a whole server, each with its self-check."""

import json
import os
import random
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from structlog.testing import capture_logs
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.e2e.live import OCTAVO, LiveServer, wait_until
from tests.engine.families import GENERIC, SETTINGS, TUNED, check_against_transformers, eight_requests, family_model
from tests.engine.harness import generate, make_engine, oracle_logprobs, random_model, worst_error

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

WIDE = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 2, "max_position_embeddings": 4096}


def gpu_engine(folder, **settings):
    with capture_logs() as log:
        engine = make_engine(folder, device="cuda", **settings)
    assert engine.backend.name == "cuda" and {event["path"] for event in log if "path" in event} <= {"tuned", "generic"}
    return engine


@pytest.mark.parametrize("family", [*TUNED, *GENERIC])
def test_eight_ragged_speculating_requests_match_transformers_also_when_preempted(tmp_path, family):
    oracle = family_model(tmp_path, family)
    roomy = gpu_engine(tmp_path, **SETTINGS)
    check_against_transformers(roomy, oracle, eight_requests())
    assert check_against_transformers(roomy, oracle, eight_requests())[-1].cached_tokens > 0
    layout = roomy.plan.layout
    budget = roomy.plan.reserve_bytes + (layout.peak_blocks(256) + 2) * layout.block_bytes
    tight = gpu_engine(tmp_path, kv_cache_budget=budget, **SETTINGS)
    check_against_transformers(tight, oracle, eight_requests())
    assert tight.stats().preemptions > 0


@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "size", "cache"),
    [
        (torch.bfloat16, 32, 8, 128, "auto"),
        (torch.bfloat16, 15, 5, 64, "auto"),
        (torch.bfloat16, 4, 1, 256, "auto"),
        (torch.float16, 28, 4, 128, "auto"),
        (torch.bfloat16, 16, 16, 96, "int8"),
    ],
    ids=str,
)
def test_long_rows_are_about_as_near_to_float32_as_transformers_is_in_16_bits(
    tmp_path, dtype, heads, kv_heads, size, cache
):
    shape = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": size}
    oracle = random_model(tmp_path, "qwen3", dtype=dtype, **WIDE, **shape)
    rng, fields = random.Random(0), {"max_tokens": 20, "logprobs": 2, "prompt_logprobs": 0}
    prompts = [rng.choices(range(200), k=length) for length in (3000, 700, 65, 2, *range(10, 40))]
    replies = generate(gpu_engine(tmp_path, kv_cache_dtype=cache), [(prompt, fields) for prompt in prompts])
    ours = max(worst_error(oracle, *pair) for pair in zip(prompts, replies, strict=True))
    exact = oracle_logprobs(oracle, prompts[0])
    with torch.no_grad():
        rounded = oracle.to("cuda", dtype)(torch.tensor(prompts[:1], device="cuda")).logits[0].float().log_softmax(-1)
    assert ours < (rounded.cpu() - exact).abs().max()


def test_the_same_steps_give_the_same_bits(tmp_path):
    random_model(tmp_path, dtype=torch.bfloat16, **WIDE, num_attention_heads=32, num_key_value_heads=8, head_dim=128)
    rng, fields = random.Random(0), {"max_tokens": 100, "logprobs": 2, "temperature": 1.0, "top_p": 0.9}
    requests = [(rng.choices(range(200), k=length), fields) for length in (3000, 1500, 5)]
    assert generate(gpu_engine(tmp_path), requests) == generate(gpu_engine(tmp_path), requests)


@pytest.fixture
def with_tokenizer(tmp_path):
    random_model(tmp_path, vocab_size=259, max_position_embeddings=8192)
    pieces = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    return tmp_path


def test_a_server_takes_the_gpu_unasked_and_its_requests_outlast_its_worker(with_tokenizer):
    body = {"prompt": "Hello", "max_tokens": 4000, "ignore_eos": True}
    with LiveServer(with_tokenizer) as server, ThreadPoolExecutor(8) as pool:
        assert server.wait_for("backend_ready")["backend"] == "cuda" and not server.events("slower_path")
        choices = {"structured_outputs": {"choice": ["yes", "no"]}}
        assert server.post("/v1/completions", prompt="Hello", **choices)["choices"][0]["text"] in ("yes", "no")
        replies = [pool.submit(server.post, "/v1/completions", seed=seed, **body) for seed in range(8)]
        wait_until(lambda: server.stats()["running"] == 8, "the requests to run")
        os.kill(server.worker_pid, signal.SIGKILL)
        assert [reply.result()["usage"]["completion_tokens"] for reply in replies] == [4000] * 8
        assert [event["backend"] for event in server.events("backend_ready")] == ["cuda", "cuda"]


def test_the_plan_is_for_the_gpu(with_tokenizer, card):
    assert card.name in subprocess.check_output([*OCTAVO, "plan", with_tokenizer], text=True)
