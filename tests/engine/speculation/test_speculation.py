"""Drafts: where they come from, how long they are, and that they never change a reply."""

import pytest
import torch

from config.errors import StartupError
from engine.sampling import Sampling
from engine.scheduling.sequence import Sequence
from engine.speculation.ngram import NgramDrafter
from tests.engine.harness import engine_with_blocks, generate, make_engine, random_model

FEW = dict.fromkeys(range(10, 14), 6.0)  # a bias that makes random weights repeat themselves
REQUESTS = [
    (range(10, 10 + length), {"max_tokens": 41, "logprobs": 2, "logit_bias": FEW, "seed": length} | fields)
    for length, fields in [
        (1, {}),
        (31, {"temperature": 0.7, "n": 2}),
        (64, {"temperature": 1.5, "top_p": 0.8}),
        (70, {"frequency_penalty": 0.1, "presence_penalty": 0.3, "repetition_penalty": 1.1}),
        (9, {"temperature": 1.0, "stop_token_ids": frozenset([13]), "n": 6}),
        (100, {"prompt_logprobs": 0}),
    ]
]
HYBRID = {"model_type": "lfm2", "layer_types": ["conv", "full_attention", "conv"], "block_auto_adjust_ff_dim": False}
SLIDING = {"model_type": "mistral", "sliding_window": 20}


def sequence_of(tokens):
    return Sequence(0, 0, Sampling(max_tokens=999), list(tokens), 1)


@pytest.mark.parametrize(
    ("tokens", "drafts"),
    [
        ([1, 2, 3], []),
        ([1, 2, 3, 4, 5, 9, 3, 7, 1, 2, 3], [4, 5, 9, 3]),  # the longest match, not the latest
        ([3, 4, 8, 3, 5, 9, 3], [5, 9, 3, 5]),  # the latest of equals, carried on past the end
        ([55296, 70000, 55296], [70000, 55296, 70000, 55296]),
    ],
)
def test_a_pinned_ngram_draft_continues_the_best_earlier_match(tokens, drafts):
    assert NgramDrafter(4, pinned=True).propose(sequence_of(tokens), 9, 64) == drafts


def test_ngram_drafts_grow_while_they_are_right_and_shrink_in_a_full_batch():
    drafter, sequence = NgramDrafter(8, pinned=False), sequence_of([*range(100), 0, 1])
    early = len(drafter.propose(sequence, 99, 1))
    sequence.tokens += range(2, 14)
    crowded, alone, cramped = (drafter.propose(sequence, room, rows) for room, rows in [(99, 32), (99, 1), (3, 1)])
    assert alone == list(range(14, 22))
    assert early < 3
    assert len(crowded) < 4
    assert cramped == [14, 15, 16]


def test_a_sequence_whose_matches_mislead_stops_drafting():
    drafter, sequence = NgramDrafter(8, pinned=False), sequence_of([1, 2, 50, 1, 2])
    assert drafter.propose(sequence, 99, 1)
    sequence.tokens += [token for unique in range(60, 80) for token in (unique, 1, 2)]
    assert not drafter.propose(sequence, 99, 1)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in ("llama", "hybrid", "sliding", "generic")}
    random_model(folders["llama"], dtype=torch.bfloat16)
    random_model(folders["hybrid"], seed=1, **HYBRID)
    random_model(folders["sliding"], seed=2, vocab_size=150, **SLIDING)
    random_model(folders["generic"], "olmo2", seed=3)
    return folders


@pytest.mark.parametrize(
    ("target", "draft"),
    [("llama", "ngram"), ("hybrid", "ngram"), ("llama", "hybrid"), ("hybrid", "sliding"), ("llama", "generic")],
)
@pytest.mark.parametrize("length", ["auto", 5])
def test_speculation_changes_no_bit_even_under_preemption(folders, target, draft, length):
    plain = generate(make_engine(folders[target], speculative="off"), REQUESTS)
    settings = {"speculative": str(folders.get(draft, draft)), "speculative_tokens": length}
    least = make_engine(folders[target], **settings).plan.layout.peak_blocks(160)
    engine = engine_with_blocks(folders[target], least + 3, max_num_batched_tokens=50, **settings)
    assert generate(engine, REQUESTS) == plain
    assert {reply.finish for reply in plain} == {"stop", "length"}
    stats = engine.stats()
    assert stats.preemptions
    if length != "auto" or draft == "ngram":  # a draft model as large as its target is never worth a draft
        assert 0 < stats.accepted_draft_tokens < stats.draft_tokens


def test_a_draft_model_shares_the_targets_random_numbers(folders):
    engine = make_engine(folders["hybrid"], speculative=str(folders["hybrid"]), speculative_tokens=4)
    generate(engine, [(range(45), {"max_tokens": 61, "temperature": 1.0, "n": 2, "frequency_penalty": 0.5})])
    assert engine.stats().accepted_draft_tokens == engine.stats().draft_tokens == 2 * 48


def test_a_small_draft_model_drafts_less_when_it_is_wrong(folders, tmp_path):
    random_model(tmp_path, num_hidden_layers=1, hidden_size=8, intermediate_size=8, head_dim=2)
    drafted = []
    for bias in ({10: 100.0}, {}):
        engine = make_engine(folders["llama"], speculative=str(tmp_path))
        generate(engine, [(range(5), {"max_tokens": 100, "logit_bias": bias})])
        drafted.append(engine.stats().draft_tokens / (99 - engine.stats().accepted_draft_tokens))  # in each step
    assert drafted[0] > 4 > 1 > drafted[1] > 0


def test_a_draft_models_weights_and_cache_are_in_the_plan(folders):
    alone, paired = (make_engine(folders["llama"], speculative=s).plan for s in ("off", str(folders["sliding"])))
    assert [part.name for part in paired.parts][:2] == ["weights", "draft weights"]
    assert paired.sequences < alone.sequences


def test_a_draft_model_with_a_shorter_context_is_refused(folders, tmp_path):
    random_model(tmp_path, max_position_embeddings=128)
    with pytest.raises(StartupError, match="draft model's context is only 128"):
        make_engine(folders["llama"], speculative=str(tmp_path))
