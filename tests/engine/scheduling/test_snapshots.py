"""The prefix cache of models with recurrent layers, against the made-up model that checks every read."""

import itertools
import random
from types import SimpleNamespace

import pytest

from cache.layout import AttentionKind, RecurrentKind
from cache.recurrent import RecurrentTable
from tests.engine.simulation import NoisyOracle, Simulation, submit

FULL, STATE = AttentionKind(64), RecurrentKind(20_000, 4)
STATE_BLOCKS = 10  # of 2,048 bytes
HYBRID = [STATE, FULL]
MODELS = {"hybrid": HYBRID, "alone": [STATE], "mixed": [STATE, FULL, AttentionKind(64, 40), RecurrentKind(3000, 4)]}


def words(rng, count):
    """The made-up model draws none of these."""
    return [rng.randrange(100, 1000) for _ in range(count)]


def ask(simulation, prompt, **sampling):
    """The reply, and how many of the prompt's tokens came from the cache."""
    request = len(simulation.requests)
    submit(simulation, request, prompt, **sampling)
    simulation.drain()
    return simulation.tokens[request, 0], simulation.cached_tokens[request]


def next_history(edit, rng, prompt, reply):
    """What a template makes of the last turn, and how many of its leading tokens are as the model saw them."""
    if edit == "thinking dropped":
        kept = prompt[: -rng.randint(1, 32)]
        return kept + words(rng, 3) + reply[len(reply) // 2 :], len(kept)
    kept = prompt + reply[: len(reply) - (rng.randint(1, 32) if edit == "trimmed" else 0)]
    return kept, len(kept)


@pytest.mark.parametrize("edit", ["kept", "thinking dropped", "trimmed"])
@pytest.mark.parametrize("drafts", [False, True])
@pytest.mark.parametrize(("model", "blocks"), [("hybrid", 110), ("hybrid", None), ("alone", 6), ("mixed", 400)])
def test_a_chats_next_turn_recomputes_what_changed_and_at_most_64_tokens_more(edit, drafts, model, blocks):
    for seed in range(2):
        rng, drafter = random.Random(seed), NoisyOracle(seed, 0.6) if drafts else None
        simulation = Simulation(MODELS[model], blocks, max_tokens=[512, 50][seed], context=1500, drafter=drafter)
        history, same = words(rng, 150), 0
        for _ in range(5):
            prompt = history + words(rng, rng.randint(33, 70))
            reply, cached = ask(simulation, prompt, max_tokens=rng.choice([33, 64, 140]) + rng.randrange(9))
            assert same - 64 <= cached <= same
            history, same = next_history(edit, rng, prompt, reply)


def test_refused_drafts_across_a_boundary_cost_no_snapshot():
    always_wrong = SimpleNamespace(propose=lambda sequence, room, sequences: [77] * min(room, 4))
    simulation = Simulation(HYBRID, 200, context=400, drafter=always_wrong)
    prompt = words(random.Random(0), 10)
    submit(simulation, 0, prompt, max_tokens=300)
    while len(prompt + simulation.tokens[0, 0]) < 190:  # its drafts have reached 192, and then a stop string ends it
        simulation.step()
    simulation.abort(0, None)
    assert ask(simulation, (prompt + simulation.tokens[0, 0])[:159], max_tokens=1)[1] == 128


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("step_tokens", [512, 100])
@pytest.mark.parametrize(("model", "blocks"), [("hybrid", 600), ("mixed", 600), ("hybrid", None)])
def test_a_shared_system_prompt_is_reused_from_its_third_use(together, step_tokens, model, blocks):
    rng = random.Random(0)
    simulation = Simulation(MODELS[model], blocks, slab_blocks=300, max_tokens=step_tokens, context=600)
    system = words(rng, 330)
    for request in range(7):
        submit(simulation, request, system + words(rng, 100 + request), max_tokens=40)
        if not together:
            simulation.drain()
    simulation.drain()
    assert [simulation.cached_tokens[request] for request in range(2, 7)] == [320] * 5


def test_a_system_prompt_before_short_questions_is_mostly_reused_from_its_second_use():
    rng, simulation = random.Random(0), Simulation(HYBRID, 600, context=600)
    system = words(rng, 330)
    assert [ask(simulation, system + words(rng, 30), max_tokens=90)[1] for _ in range(2)] == [0, 320]


@pytest.mark.parametrize("choices", [1, 3])
def test_a_long_reply_leaves_two_snapshots_beside_that_of_its_prompt(choices):
    simulation = Simulation(HYBRID, 2000, context=900, max_tokens=40, drafter=NoisyOracle(0, 0.7))
    ask(simulation, words(random.Random(0), 320), max_tokens=10 * 32 + 5, n=choices)
    assert simulation.pool.cached == 10 + 10 * choices + STATE_BLOCKS * (1 + 2 * choices)


@pytest.mark.parametrize("spare_states", [1, 2])
def test_a_long_reply_in_a_tight_pool_does_not_push_out_its_prompts_snapshot(spare_states):
    simulation, prompt = Simulation(HYBRID, 13 + STATE_BLOCKS * (1 + spare_states), context=400), list(range(100, 300))
    ask(simulation, prompt, max_tokens=200)
    assert ask(simulation, prompt[:-5], max_tokens=1)[1] == 160


def test_keys_that_were_computed_again_count_as_recently_used():
    """The second prompt finds no snapshot. Then all that is older than its keys and last two snapshots goes."""
    rng, simulation = random.Random(0), Simulation(HYBRID, 200, context=400)
    system = words(rng, 64)
    ask(simulation, system + words(rng, 70), max_tokens=1)
    ask(simulation, prompt := system + words(rng, 70), max_tokens=1)
    while simulation.pool.cached > 4 + 2 * STATE_BLOCKS:
        simulation.pool._free.append(simulation.pool.index.evict())
    assert ask(simulation, prompt, max_tokens=1)[1] == 128


@pytest.mark.parametrize("piece", [0, 4, 9])
def test_a_snapshot_that_lost_a_block_is_no_hit_and_is_made_whole_again(piece):
    simulation, prompt = Simulation(HYBRID, 200, context=400), list(range(100, 200))
    ask(simulation, prompt, max_tokens=1)
    index = simulation.pool.index
    lost = next(block for block in index.idle if simulation.memory.blocks[block][0] == (0, piece))
    index.idle.move_to_end(lost, last=False)
    simulation.pool._free.append(index.evict())
    assert [ask(simulation, [*prompt[:90], end], max_tokens=1)[1] for end in (1, 2)] == [0, 64]


@pytest.mark.parametrize("seed", range(8))
def test_snapshots_never_cause_a_preemption_or_a_wait(seed, monkeypatch):
    """Each prompt is its own, and a pool that holds all at their longest preempts nobody."""
    rng = random.Random(seed)
    prompts = [words(rng, rng.randint(1, 90)) for _ in range(4)]
    blocks = sum(STATE_BLOCKS + -(-(len(prompt) + 70) // 32) for prompt in prompts) + seed * 3

    def run():
        simulation = Simulation(HYBRID, blocks, max_tokens=48)
        for request, prompt in enumerate(prompts):
            submit(simulation, request, prompt, max_tokens=70)
        steps = next(step for step in itertools.count() if not simulation.step().chunks)
        return steps, simulation.scheduler.preemptions

    steps, preemptions = run()
    monkeypatch.setattr(RecurrentTable, "use_spare_blocks", lambda *_: None)
    assert (steps, preemptions) == (run()[0], 0)


def test_an_unbounded_pool_stops_growing_however_many_snapshots_are_left():
    rng, simulation = random.Random(0), Simulation(HYBRID, slab_blocks=4, context=400)
    system = words(rng, 70)
    for _ in range(12):
        ask(simulation, system + words(rng, 100), max_tokens=130)
    assert len(simulation.memory.blocks) <= 10 + 7 * STATE_BLOCKS  # its keys, its state and six snapshots
