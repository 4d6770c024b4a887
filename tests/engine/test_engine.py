"""Loading, sampling rules and failures, on a small random Llama."""

import mmap
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from structlog.testing import capture_logs

import engine.kernels
from config.errors import StartupError
from engine.kernels.cpu import _native
from tests.engine.harness import generate, make_engine, oracle_logprobs, random_model, worst_error

PROMPT = [(7 * i) % 200 for i in range(45)]
SCORED = {"max_tokens": 6, "logprobs": 2, "prompt_logprobs": 2}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, random_model(folder, shard="40KB")


@pytest.mark.parametrize("kernels", [*_native.instruction_sets(), "reference"])
@pytest.mark.parametrize("attention", ["fused", "gather"])
def test_a_sharded_checkpoint_matches_transformers_on_every_path(llama, kernels, attention):
    folder, oracle = llama
    assert len(list(folder.glob("*.safetensors"))) > 1
    engine = make_engine(folder, kernels=kernels, attention=attention)
    [reply] = generate(engine, [(PROMPT, SCORED)])
    assert worst_error(oracle, PROMPT, reply) < 1e-4
    path = "gather" if kernels == "reference" else attention
    assert {name for name, count in engine.stats().attention_launches.items() if count} == {path}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.01), (torch.bfloat16, 0.1)])
def test_a_16_bit_checkpoint_runs_in_its_own_dtype(tmp_path, dtype, tolerance):
    oracle = random_model(tmp_path, dtype=dtype)
    engine = make_engine(tmp_path)
    assert getattr(torch, engine.plan.precision.dtype) == dtype
    assert worst_error(oracle, PROMPT, generate(engine, [(PROMPT, SCORED)])[0]) < tolerance


def test_the_reserve_is_the_workspace_that_attention_allocates(llama):
    engine = make_engine(llama[0])
    assert engine.backend.workspace.nbytes == engine.plan.reserve_bytes


def test_a_sequence_that_insists_on_a_slab_takes_up_only_the_pages_that_it_writes(llama):
    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    engine = make_engine(llama[0], memory_limit="1m", paged_slab_blocks="9000")
    before = resident_bytes()
    assert generate(engine, [(PROMPT, {"max_tokens": 2})])[0].finish == "length"
    assert resident_bytes() - before < 9000 * engine.plan.layout.block_bytes / 4


def test_bias_and_penalties_follow_their_definitions(llama):
    folder, oracle = llama
    fields = {"repetition_penalty": 1.3, "presence_penalty": -0.9, "frequency_penalty": 0.4, "logit_bias": {7: 3.5}}
    [reply, plain] = generate(make_engine(folder), [(PROMPT, {"max_tokens": 30} | f) for f in (fields, {})])
    with torch.no_grad():
        rows = oracle(torch.tensor([PROMPT + reply.tokens])).logits[0, len(PROMPT) - 1 : -1].tolist()
    for made, row in enumerate(rows):
        output = reply.tokens[:made]
        row[7] += 3.5
        for token in set(PROMPT + output):
            row[token] = row[token] / 1.3 if row[token] > 0 else row[token] * 1.3
            row[token] -= 0.4 * output.count(token) - 0.9 * (token in output)
        assert reply.tokens[made] == row.index(max(row))
    assert reply.tokens != plain.tokens


def test_each_choice_and_each_seed_has_its_own_random_stream(llama):
    fields = {"max_tokens": 12, "temperature": 1.0, "n": 3}
    replies = generate(make_engine(llama[0]), [(PROMPT, fields | {"seed": seed}) for seed in (0, 1, 2**64 - 1)])
    assert len({tuple(reply.tokens) for reply in replies}) == 9


def test_ids_beyond_the_tokenizer_are_never_sampled_or_listed(llama):
    fields = {"max_tokens": 40, "temperature": 5.0, "logprobs": 5, "logit_bias": {150: 100}}
    [reply] = generate(make_engine(llama[0], tokenizer_size=100), [(PROMPT, fields)])
    assert max(*reply.tokens, *(token for logprob in reply.logprobs for token, _ in logprob.top)) < 100


@pytest.mark.parametrize(
    "fields",
    [{"temperature": 1e-300}, {"temperature": 1e300}, {"repetition_penalty": 1e300}, {"repetition_penalty": 1e-300}],
)
def test_extreme_numbers_give_tokens_with_the_models_own_logprobs(llama, fields):
    folder, oracle = llama
    [reply] = generate(make_engine(folder), [(PROMPT, SCORED | {"temperature": 1.0, "top_k": 2**40} | fields)])
    assert reply.finish == "length"
    assert worst_error(oracle, PROMPT, reply) < 1e-4


def test_logits_that_are_not_numbers_fail_their_request_alone(tmp_path):
    oracle = random_model(tmp_path)
    expected = int(oracle_logprobs(oracle, [3, 4])[-1].argmax())
    weights = load_file(tmp_path / "model.safetensors")
    weights["model.embed_tokens.weight"][9] = torch.nan
    save_file(weights, tmp_path / "broken")
    (tmp_path / "broken").replace(tmp_path / "model.safetensors")
    broken, sound = generate(make_engine(tmp_path), [([3, 9], {"max_tokens": 1}), ([3, 4], {"max_tokens": 1})])
    assert "not finite" in broken.error
    assert sound.tokens == [expected]


def test_a_damaged_checkpoint_is_refused_with_its_path(tmp_path):
    random_model(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"version https://git-lfs.github.com/spec/v1")
    with pytest.raises(StartupError, match=r"Cannot read the weights in .*model\.safetensors"):
        make_engine(tmp_path)


def test_an_instruction_set_that_the_processor_lacks_is_refused(llama):
    lacking = "avx2" if "neon" in _native.instruction_sets() else "neon"
    with pytest.raises(StartupError, match=f"kernels is {lacking}, but this processor can run only"):
        make_engine(llama[0], kernels=lacking)


def test_without_native_kernels_it_says_why_it_is_slow_and_serves(llama, monkeypatch):
    monkeypatch.delattr(engine.kernels.cpu, "_native")
    monkeypatch.setitem(sys.modules, "engine.kernels.cpu._native", None)
    with capture_logs() as events:
        slow = make_engine(llama[0])
    [warning] = [event for event in events if event["event"] == "slower_path"]
    assert "were not built. Install a C++ compiler" in warning["message"]
    assert generate(slow, [(PROMPT, {"max_tokens": 2})])[0].finish == "length"
