import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import BertConfig, BertModel

from engine.embedding.bodies import EncoderInput
from engine.embedding.encoder import Encoder
from engine.execution.runner import Runner
from engine.kernels.cuda import transfer
from engine.messages import Vocabulary
from engine.models.encoder_spec import EncoderSpec
from tests.cuda.engines import SMALL_STEPS, TINY, cuda_engine
from tests.engine.families import FULL, SLIDING, family_model
from tests.engine.harness import generate, make_engine, random_model, worst_error

pytestmark = pytest.mark.usefixtures("unchecked")

TWO_LAYERS = TINY | {"num_hidden_layers": 2}
TYPES = {"float32": 1e-3, "float16": 3e-2} | ({"bfloat16": 0.3} if torch.cuda.is_available() else {})
SCORED = {"max_tokens": 4, "logprobs": 2, "prompt_logprobs": 1}
PROMPTS = [list(range(3, 33)), [9, 8, 7], [50, 60]]


@pytest.fixture(autouse=True)
def unprofiled(monkeypatch):
    """Each graph is then captured by its first step. test_start.py covers the profiling step."""
    monkeypatch.setattr("engine.startup.gpu.warm_up", lambda *_: None)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return folder, random_model(folder, **TINY)


def on_cpu(folder, requests, **settings):
    engine = make_engine(folder, kernels="reference", **SMALL_STEPS | settings)
    return [reply.tokens for reply in generate(engine, requests)]


@pytest.mark.parametrize("dtype", TYPES)
def test_logprobs_are_those_of_transformers_through_padded_decodes_across_slabs(tmp_path, monkeypatch, dtype):
    oracle = family_model(tmp_path, "llama", dtype=getattr(torch, dtype), **TWO_LAYERS)
    engine, shapes = cuda_engine(tmp_path, paged_slab_blocks="1"), set()
    bind = engine.backend._paged.bind

    def spy(batch, size=None, *layers):
        shapes.add((len(batch.tokens), size))
        bind(batch, size, *layers)

    monkeypatch.setattr(engine.backend._paged, "bind", spy)
    for prompt, reply in zip(PROMPTS, generate(engine, [(prompt, SCORED) for prompt in PROMPTS]), strict=True):
        assert len(reply.tokens) == 4 and worst_error(oracle, prompt, reply) < TYPES[dtype]
    assert (3, 4) in shapes and (24, None) in shapes
    assert engine.stats().slabs > 2 and engine.stats().attention_launches["gather"] == 0


@pytest.mark.parametrize(
    ("family", "settings", "tolerance"),
    [
        ("gemma3", {}, 1e-3),
        ("gemma2", {}, 1e-3),
        ("vaultgemma", {"kv_cache_dtype": "int8"}, 0.1),
        ("gemma3", {"attention": "gather"}, 1e-3),
    ],
)
def test_sliding_layers_the_generic_path_and_gather_agree_too(tmp_path, family, settings, tolerance):
    oracle = family_model(tmp_path, family, **TWO_LAYERS, layer_types=[SLIDING, FULL], sliding_window=5)
    engine, prompt = cuda_engine(tmp_path, max_num_seqs=1, max_num_batched_tokens=8, **settings), PROMPTS[0][:7]
    [reply] = generate(engine, [(prompt, SCORED | {"max_tokens": 3})])
    assert worst_error(oracle, prompt, reply) < tolerance
    assert engine.stats().attention_launches == {"fused": 0, "gather": 0} | {settings.get("attention", "fused"): 6}


@pytest.mark.parametrize(
    ("family", "config"),
    [("qwen3_moe", {}), ("granite_4", {"layer_types": ["attention"] * 2})],
    ids=["routed", "shared and without RoPE"],
)
def test_a_tuned_mixture_of_experts_agrees_too(tmp_path, family, config):
    oracle = family_model(tmp_path, family, **TWO_LAYERS | config)
    engine, prompt = cuda_engine(tmp_path, max_num_seqs=1, max_num_batched_tokens=8), PROMPTS[0][:7]
    [reply] = generate(engine, [(prompt, SCORED | {"max_tokens": 3})])
    assert worst_error(oracle, prompt, reply) < 1e-3


def test_drafts_penalties_choices_and_logprobs_come_back_in_one_transfer(tiny, transfers):
    (folder, oracle), prompt = tiny, [11, 12, 11, 12, 11]
    biased = {"max_tokens": 7, "logit_bias": {11: 15.0, 12: 15.0}, "temperature": 1.0, "frequency_penalty": 0.5}
    requests = [(prompt, SCORED | biased | {"n": 2}), (prompt, biased | {"seed": 5})]
    engine = cuda_engine(folder, speculative="ngram", speculative_tokens=2, max_num_seqs=3)
    replies = generate(engine, requests)
    assert set(transfers) == {1} and 0 < engine.stats().accepted_draft_tokens < engine.stats().draft_tokens
    assert [reply.tokens for reply in replies] == on_cpu(folder, requests)
    assert worst_error(oracle, prompt, replies[0]) < 1e-3 and len(replies[1].logprobs) == 7


def test_with_the_default_speculation_each_step_is_launched_before_the_last_has_come_back(
    tiny, two_devices, monkeypatch
):
    events, launch, read = [], Runner.launch, transfer.Download.read
    requests = [([5, 6, 7], {"max_tokens": 4, "temperature": 1.0, "presence_penalty": 2.0})]
    engine = cuda_engine(tiny[0], speculative="auto", max_num_seqs=1)
    monkeypatch.setattr(Runner, "launch", lambda *arguments: events.append("launch") or launch(*arguments))
    monkeypatch.setattr(transfer.Download, "read", lambda download: events.append("read") or read(download))
    [reply] = generate(engine, requests)
    assert events == ["launch", "launch", "read", "launch", "read", "launch", "read", "read"]
    assert [reply.tokens] == on_cpu(tiny[0], requests)


def test_a_grammar_takes_one_more_transfer_for_each_draft_that_it_accepts(tiny, transfers):
    letters = {"<s>": 0, "<pad>": 1, "</s>": 2} | {chr(97 + i): 3 + i for i in range(26)}
    tokenizer = Tokenizer(models.BPE(letters, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    vocabulary = Vocabulary(tokenizer.to_str(), 2)
    engine = cuda_engine(tiny[0], vocabulary=vocabulary, speculative="ngram", speculative_tokens=2, max_num_seqs=1)
    [reply] = generate(engine, [([3, 4, 3, 4], {"max_tokens": 9, "logprobs": 0, "grammar": 'start: "ababz"'})])
    assert (reply.tokens, reply.finish, len(reply.logprobs)) == ([3, 4, 3, 4, 28], "stop", 5)
    assert sum(transfers) - len(transfers) == engine.stats().accepted_draft_tokens > 0


def test_a_draft_model_has_graphs_of_its_own_needs_no_transfer_and_changes_no_token(tiny, transfers):
    folder, requests = tiny[0], [([5, 6, 7], {"max_tokens": 5, "temperature": 0.8})]
    engine = cuda_engine(folder, speculative=str(folder), speculative_tokens=2, max_num_seqs=1)
    replies = generate(engine, requests)
    assert set(transfers) == {1}
    assert [reply.tokens for reply in replies] == on_cpu(folder, requests)
    assert engine.stats().accepted_draft_tokens == engine.stats().draft_tokens > 0


def test_a_bounded_pool_that_runs_out_of_device_memory_is_full(tiny, card, monkeypatch):
    requests = [(list(range(first, first + 31)), {"max_tokens": 3}) for first in (3, 40)]
    engine = cuda_engine(tiny[0], paged_slab_blocks="1", max_num_batched_tokens=64, max_num_seqs=2)
    monkeypatch.setattr(type(card), "free_bytes", lambda _: 2**34 * (engine.pool.slabs < 2))
    monkeypatch.setattr(type(card), "cached_bytes", lambda _: 0)
    assert [reply.tokens for reply in generate(engine, requests)] == on_cpu(tiny[0], requests)
    # The oldest sequence takes the preempted one's cached block, and so needs no third slab.
    assert engine.pool.capacity > 100 and (engine.stats().slabs, engine.stats().preemptions) == (2, 1)


def test_an_embedding_model_gives_the_vectors_of_transformers(tmp_path, backend):
    sizes, inputs = {"vocab_size": 9, "hidden_size": 24, "intermediate_size": 40}, [[3, 4, 5], [6]]
    oracle = BertModel(BertConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)).eval().requires_grad_(False)
    oracle.save_pretrained(tmp_path)
    spec = EncoderSpec(
        folder=str(tmp_path), **sizes, heads=2, max_tokens=9, weight_bytes=0, poolings=("mean",), head=()
    )
    for tokens, vector in zip(inputs, Encoder(spec, backend).encode(list(map(EncoderInput, inputs))), strict=True):
        expected = oracle(torch.tensor([tokens])).last_hidden_state[0].mean(0)
        np.testing.assert_allclose(np.frombuffer(vector, np.float32), expected, atol=1e-4)
