"""Drafts from a trained MTP head: that they are accepted, when they are made, and that they never change a reply."""

import random

import pytest
from llguidance import LLMatcher

from engine.models.reading import read_spec
from engine.sampling import Sampling
from engine.scheduling.sequence import Sequence
from engine.speculation.drafters import HeadCosts, HeadDrafter, leading_tokens
from tests.engine.draft_heads import BRANCHING, CYCLE, NOISE, QwenOracle, train_qwen
from tests.engine.harness import engine_with_blocks, generate, make_engine, one_by_one
from tests.engine.structured.grammars import MIXED, PIECES, WORDS


def cycle(length):
    return [CYCLE[at % len(CYCLE)] for at in range(length)]


def branching(length):
    words = random.Random(length).choices(BRANCHING[::4], k=length)
    return [word + at for word in words for at in range(4)][:length]


def noise(length):
    return random.Random(length).choices(NOISE, k=length)


def ask(prompt, **fields):
    return prompt, {"max_tokens": 41, "logprobs": 2, "seed": len(prompt)} | fields


REQUESTS = [
    ask(cycle(1)),
    ask(cycle(70), temperature=0.7, n=3),
    ask(branching(31), temperature=1.0, frequency_penalty=0.3),
    ask(branching(64), temperature=1.5, top_p=0.9, n=2),
    ask(noise(100), prompt_logprobs=0),
    ask(noise(2), temperature=1.0, min_tokens=5, stop_token_ids=frozenset(NOISE[::9])),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    train_qwen(folder := tmp_path_factory.mktemp("trained"))
    return folder


@pytest.fixture(scope="module")
def plain(folder):
    return one_by_one(make_engine(folder, speculative="off"), REQUESTS)


def with_log(engine):
    """The list gets each step's chunks as (request, tokens before it, drafts, accepted drafts, from the head)."""
    steps, commit = [], engine.scheduler.commit

    def note(schedule, results):
        steps.append([])
        for chunk, result in zip(schedule.chunks, results, strict=True):
            sequence = chunk.sequence
            if drawn := result.drawn.get(sequence.choice):
                counts = chunk.start, len(chunk.drafts), len(drawn.tokens) - 1
                steps[-1].append((sequence.request, *counts, bool(sequence.head_tokens)))
        return commit(schedule, results)

    engine.scheduler.commit = note
    return engine, steps


def test_rows_of_one_batch_each_advance_by_their_own_accepted_drafts(folder):
    """The head goes on along the cycle, from which grammars send two of the replies back. Two begin with one token."""

    def repeating(tokens):
        return LLMatcher.grammar_from_regex("(" + "".join(f"[{PIECES[token]}]" for token in tokens) + "){50}")

    requests = [ask(cycle(1)), ask(cycle(35), grammar=repeating(CYCLE[1:4])), ask(cycle(1), grammar=repeating([11]))]
    requests += [ask(cycle(2), max_tokens=4), ask(cycle(20))]
    engine, steps = with_log(make_engine(folder, speculative="mtp", speculative_tokens=4, **WORDS))
    step = engine.step

    def step_once_all_are_compiled():
        while engine.compiling:
            engine.generation.admit_compiled()
        return step()

    engine.step = step_once_all_are_compiled
    assert generate(engine, requests) == one_by_one(make_engine(folder, speculative="off", **WORDS), requests)
    assert sorted(row[:4] for row in steps[1]) == [
        (0, 1, 4, 4),
        (1, 35, 4, 2),
        (2, 1, 4, 0),
        (3, 2, 2, 2),
        (4, 20, 4, 4),
    ]


def test_a_trained_head_is_right_wherever_the_text_can_be_foreseen(folder):
    engine = make_engine(folder, speculative="mtp", speculative_tokens=3)
    [reply] = generate(engine, [ask(cycle(5))])
    assert reply.tokens == cycle(46)[5:]
    assert engine.stats().accepted_draft_tokens == engine.stats().draft_tokens == 30


def test_the_head_shares_the_models_random_numbers(folder):
    """Every fourth token is one of eight by chance, so a draft with numbers of its own would seldom match it."""
    engine, steps = with_log(make_engine(folder, speculative="mtp", speculative_tokens=4))
    generate(engine, [ask(branching(9), temperature=1.0, max_tokens=100, n=4)])
    whole = [accepted == 4 for step in steps for _, _, drafts, accepted, _ in step if drafts == 4]
    assert sum(whole) > 0.4 * len(whole)


@pytest.mark.parametrize(("speculative", "length"), [("mtp", 5), ("auto", 16), ("auto", "auto")])
def test_it_changes_no_bit_under_preemption_or_from_the_prefix_cache(folder, plain, speculative, length):
    settings = {"speculative": speculative, "speculative_tokens": length, "max_num_batched_tokens": 50}
    blocks = 2 * make_engine(folder, **settings).plan.layout.peak_blocks(100)
    engine = engine_with_blocks(folder, blocks, **settings)
    assert generate(engine, REQUESTS) == plain
    assert engine.stats().preemptions and 0 < engine.stats().accepted_draft_tokens < engine.stats().draft_tokens


def test_after_a_prefix_hit_the_head_drafts_what_it_would_have_drafted(folder):
    engine, steps = with_log(make_engine(folder, speculative="mtp", speculative_tokens=3))
    cold = make_engine(folder, speculative="mtp", speculative_tokens=3)
    [first] = generate(engine, [ask(branching(40), temperature=1.0, max_tokens=60)])
    turn = ask(branching(40) + first.tokens[:57], temperature=1.0)  # on the blocks of a reply, which drafts went over
    cold, expected = with_log(cold)
    steps.clear()
    [hit] = generate(engine, [turn])
    assert hit.cached_tokens == 96 and [hit] == generate(cold, [turn])
    assert steps[1:] == expected[1:]


def test_it_changes_no_bit_of_replies_that_follow_grammars(folder):
    engine = make_engine(folder, speculative="auto", speculative_tokens=3, **WORDS)
    assert generate(engine, MIXED) == generate(make_engine(folder, speculative="off", **WORDS), MIXED)
    assert 0 < engine.stats().accepted_draft_tokens < engine.stats().draft_tokens


def test_drafts_from_a_part_of_the_vocabulary_lose_only_the_tokens_beyond_it(folder, plain, monkeypatch):
    beyond = ask(noise(100), logit_bias=dict.fromkeys(range(BRANCHING.stop), -100.0))
    [alone] = generate(make_engine(folder, speculative="off"), [beyond])
    monkeypatch.setattr("engine.speculation.drafters.leading_tokens", lambda *_: BRANCHING.stop)
    engine, steps = with_log(make_engine(folder, speculative="mtp", speculative_tokens=2))
    assert generate(engine, [*REQUESTS, beyond]) == [*plain, alone]
    accepting = {request for step in steps for request, _, _, accepted, _ in step if accepted}
    assert {0, 1, 2, 3} <= accepting and len(REQUESTS) not in accepting and min(alone.tokens) >= BRANCHING.stop


def test_ngrams_take_over_from_a_head_that_is_wrong_about_a_text_that_repeats(tmp_path):
    QwenOracle(tmp_path)
    # A grammar dictates the reply, and the head knows nothing of that.
    engine, steps = with_log(make_engine(tmp_path, **WORDS))
    generate(engine, [ask([5], grammar=LLMatcher.grammar_from_regex("(xyzuvw){30}"), max_tokens=120)])
    sources = [from_head for step in steps for _, _, drafts, _, from_head in step if drafts]
    assert sources[0] and not any(sources[-5:])
    assert sum(map(bool, steps)) < 40  # the others waited for the grammar


def lengths(steps, chance, sequences=1, costs=HeadCosts(0.03, 0.3, 0.0)):  # noqa: B008
    """Of each step's drafts, where each is right by this chance."""
    drafter, rng, found = HeadDrafter(costs, 250_000, 8, pinned=False, ngrams=False), random.Random(0), []
    sequence = Sequence(0, 0, Sampling(max_tokens=9999), [1, 2], 1)
    for step in range(steps):
        found.append(len(drafter.propose(sequence, 99, sequences)))
        right = next((at for at in range(found[-1]) if rng.random() >= chance(step)), found[-1])
        sequence.last_guesses = right, min(found[-1], right + 1)
    return found


def test_a_head_that_is_wrong_is_seldom_asked_and_comes_back_once_it_is_right():
    found = lengths(400, lambda step: step >= 300)
    assert 0 < sum(found[100:300]) < 200 / 8
    assert min(found[-30:]) >= 4


def test_drafts_shorten_in_a_batch_and_stop_in_a_large_one():
    alone, few, many = (sum(lengths(200, lambda _: 0.7, sequences)) / 200 for sequences in (1, 4, 32))
    assert 3.5 > alone > few > 0.9 and many == 0


def test_rows_that_read_experts_of_their_own_make_drafts_shorter(tmp_path):
    QwenOracle(tmp_path, "qwen3_5_moe")
    costs = HeadCosts.of(read_spec(tmp_path), 200)
    assert sum(lengths(99, lambda _: 0.8, 1, costs)) < sum(lengths(99, lambda _: 0.8, 1, costs._replace(experts=0.0)))


@pytest.mark.parametrize(
    ("recent", "cost", "tokens"),
    [
        ([9] * 97 + [40_000, 70_000, 248_045], 0.33, 32_768),  # English, and a template's token
        ([9] * 97 + [40_000, 70_000, 248_045], 0.001, 248_077),  # where the output matrix costs next to nothing
        ([9] * 20 + [100_000] * 80, 0.33, 131_072),  # another language
        ([9] * 20 + [240_000] * 80, 0.33, 248_077),
    ],
)
def test_the_head_drafts_from_as_much_of_the_vocabulary_as_pays(recent, cost, tokens):
    assert leading_tokens(recent, 248_077, cost) == tokens
