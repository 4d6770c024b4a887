"""Several steps in flight, over the made-up model that checks every read of the cache."""

import itertools
import random
import time
from collections import Counter
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from engine.execution.step import Overlap
from engine.messages import Caller, Submit
from engine.scheduling.batch_share import BatchShare
from engine.scheduling.lanes import Lanes
from engine.workloads.steps_in_flight import StepsInFlight
from tests.engine.simulation import FULL, Fixed, Simulation, WithDisk, expected_tokens, make_sampling, random_submit

GPU = {"steps": 2, "hands_on_tokens": True}
THREE_STAGES = {"steps": 3, "hands_on_tokens": False}


@pytest.fixture(autouse=True)
def unlogged(monkeypatch):
    """A failed step's traceback takes longer to print than a simulation does to run."""
    monkeypatch.setattr("engine.workloads.steps_in_flight.log_failed_step", lambda requests: None)


class Launched:
    """A made-up step. One that is `doomed` fails when it is collected."""

    device_seconds = None

    def __init__(self, works, results, doomed):
        self.works, self.results, self.doomed = works, results, doomed

    def draw(self, constraints, updated, void):
        pass

    def collect(self, void):
        if self.doomed:
            raise ValueError("doomed")
        return self.results

    def token(self, work):
        [drawn] = [
            result.drawn[work.choices[0]]
            for own, result in zip(self.works, self.results, strict=True)
            if own.request == work.request and work.choices[0] in own.choices
        ]
        return drawn.tokens


class Overlapping(Simulation):
    """Steps both lanes as the engine does, and is the runner too. A step runs when it is launched."""

    failure = None  # of the next step: "launch" or "collect"

    def overlap(self, steps, hands_on_tokens, drafter=None):
        self.lanes = Lanes(self.scheduler.cache, *self.limits, drafter)
        executor = SimpleNamespace(overlap=Overlap(steps, hands_on_tokens), wait=self.wait, note_commit=lambda: None)
        self.steps = StepsInFlight(self.lanes, self, executor, {}, itertools.count().__next__)
        self.share = BatchShare(self.limits[1])
        self.launches = []  # for each step, whether another was in flight, and its works
        self.expects_failure = False
        return self

    def wait(self):
        """Is called on a failed step, and lets only the planned ones through."""
        if not self.expects_failure:
            raise

    def launch(self, step, before):
        failure, self.failure = self.failure, None
        self.launches.append((before is not None, step.works))
        works = [replace(work, tokens=before.token(work)) if work.awaits_token else work for work in step.works]
        results = self.compute(self.schedule, works)
        if failure == "launch":
            self.expects_failure = True
            raise ValueError("doomed")
        return Launched(works, results, doomed=failure == "collect")

    def submit(self, submit):
        self.scheduler = self.lanes.for_request(submit)
        super().submit(submit)

    def abort(self, request, choice):
        self.lanes.abort(request, choice)
        super().abort(request, choice)

    def step(self):
        in_flight = self.steps.turn
        busy = [lane.busy for lane in self.lanes.both]
        if in_flight:
            busy[in_flight.is_batch] = True
        turn = self.share.next_turn(*busy)
        self.expects_failure = any(flight.launched.doomed for flight in self.steps._flights)
        if in_flight and in_flight != turn:
            self.report(self.steps.collect_all())
            return
        self.report(self.steps.collect_drafts())
        self.schedule = self.lanes.for_turn(turn).schedule(
            self.prompt_allowance, (), turn.most_tokens, self.steps.overlap
        )
        self.report(self.steps.launch(turn, self.schedule))
        if turn.is_short:
            self.expects_failure = any(flight.launched.doomed for flight in self.steps._flights)
            self.report(self.steps.collect_all())

    def report(self, ended):
        for step in ended:
            self.take(step.outputs, step.failures)
            promoted = self.lanes.end_turn(step.turn, step.schedule)
            tokens = step.schedule.tokens
            self.share.observe(step.turn, 10 + tokens if tokens else 0, tokens, self.lanes.batch.busy, promoted)

    def held_blocks(self):
        fetching = getattr(self.scheduler.cache, "_waiting", {})
        held = [block for lane in self.lanes.both for each in lane.running for block in each.tables.blocks()]
        return held + [block for each in fetching.values() for block in each.held]

    def drain(self):
        for _ in range(20000):
            if not (self.steps.turn or any(lane.busy for lane in self.lanes.both)):
                return
            self.step()
            if any(each.tables.fetching for lane in self.lanes.both for each in lane.running):
                time.sleep(0.0002)
        raise AssertionError("the requests never end")

    def add(self, request, prompt_length, **sampling):
        self.submit(Submit(request, [request] * prompt_length, make_sampling(**sampling), Caller()))

    def check_answers(self):
        failed = {failure.request for failure in self.failures}
        assert all("doomed" in failure.message for failure in self.failures)
        for key, tokens in self.tokens.items():
            expected = expected_tokens(self.requests[key[0]], key[1])
            if key in self.aborted or key[0] in failed:
                assert tokens == expected[: len(tokens)]
            else:
                assert tokens == expected and key in self.finished
        assert self.pool.used == 0


class OverlappingWithDisk(Overlapping, WithDisk):
    pass


def run_at_random(simulation, rng, counts):
    stems = [[rng.randrange(50) for _ in range(200)] for _ in range(2)]
    batch_share = rng.choice([0, 0, 0.5])
    for request in range(rng.randint(1, 10)):
        submit = random_submit(rng, simulation, stems, request, background=rng.random() < batch_share)
        submit.sampling = make_sampling(
            max_tokens=submit.sampling.max_tokens,
            n=submit.sampling.n,
            stop_token_ids=rng.sample(range(50), rng.choice([0, 3])),
            prompt_logprobs=rng.choice([None, None, 0]),
        )
        simulation.submit(submit)
        for _ in range(rng.choice([0, 1, 5, 20])):
            if rng.random() < 0.02:
                simulation.failure = rng.choice(["launch", "collect"])
            simulation.step()
            if rng.random() < 0.04:
                simulation.abort(rng.randint(0, request), rng.choice([None, 0, 1]))
            if rng.random() < 0.1:
                simulation.evict(rng)
    simulation.drain()
    simulation.check_answers()
    counts["overlapped"] += sum(overlapped for overlapped, _ in simulation.launches)
    counts["steps"] += len(simulation.launches)
    counts["preemptions"] += sum(lane.preemptions for lane in simulation.lanes.both)
    counts["failures"] += len(simulation.failures)


@pytest.mark.parametrize("device", [GPU, THREE_STAGES], ids=["a GPU", "three stages"])
def test_every_request_ends_with_its_own_answer_and_no_block_leaks(device):
    counts = Counter()
    for seed in range(100):
        simulation = Overlapping.at_random(rng := random.Random(seed))
        run_at_random(simulation.overlap(**device, drafter=simulation.scheduler._drafter), rng, counts)
    assert counts["overlapped"] > counts["steps"] / 4 and counts["preemptions"] > 20 and counts["failures"] > 20


def test_blocks_that_are_published_in_flight_come_back_right_from_the_disk(tmp_path):
    read = 0
    for seed in range(20):
        simulation = OverlappingWithDisk.at_random(rng := random.Random(seed))
        cache = simulation.attach(tmp_path / str(seed), 1000)
        simulation.overlap(**GPU, drafter=simulation.scheduler._drafter)
        stems = [[rng.randrange(50) for _ in range(200)]]
        for request in range(6):
            simulation.submit(random_submit(rng, simulation, stems, request))
            for _ in range(rng.choice([2, 30])):
                simulation.step()
            while cache.writer.pending:
                time.sleep(0.0005)
            simulation.pool.drop_cached()
        simulation.drain()
        simulation.check_answers()
        read += cache.reader.read
    assert read > 10


def widths(simulation):
    return [[len(work.tokens + work.drafts) for work in works] for _, works in simulation.launches]


def test_every_step_but_the_first_overlaps_and_none_goes_beyond_max_tokens():
    simulation = Overlapping([FULL]).overlap(**GPU)
    simulation.add(0, 5, max_tokens=4)
    simulation.add(1, 3, max_tokens=2)
    simulation.drain()
    assert widths(simulation) == [[5, 3], [1, 1], [1], [1]]
    assert [overlapped for overlapped, _ in simulation.launches] == [False, True, True, True]


def test_choices_that_fork_sit_one_step_out_and_then_join_the_whole_batch():
    simulation = Overlapping([FULL]).overlap(**GPU)
    simulation.add(0, 5, max_tokens=5)
    simulation.add(1, 3, max_tokens=3, n=2)
    simulation.drain()
    assert widths(simulation) == [[5, 3], [1], [1, 1, 1], [1, 1, 1], [1]]


def test_a_step_with_drafts_is_waited_for_and_the_batch_stays_whole():
    simulation = Overlapping([FULL]).overlap(**GPU, drafter=Fixed([99]))
    for request in range(2):
        simulation.add(request, 3, max_tokens=5)
    simulation.drain()
    assert widths(simulation) == [[3, 3], [2, 2], [2, 2], [2, 2], [1, 1]]
    assert [overlapped for overlapped, _ in simulation.launches] == [False, True, False, False, False]


@pytest.mark.parametrize(("sequences", "drafts"), [(4, True), (5, False)])
def test_a_few_drafts_do_not_cost_a_large_batch_its_overlap(sequences, drafts):
    drafter = SimpleNamespace(propose=lambda sequence, room, _: [99, 99][:room] if sequence.request == 0 else [])
    simulation = Overlapping([FULL]).overlap(**GPU, drafter=drafter)
    for request in range(sequences):
        simulation.add(request, 3, max_tokens=6)
    simulation.drain()
    assert (simulation.lanes.interactive.draft_tokens > 0) == drafts


def test_a_long_prompts_chunks_follow_one_another_down_the_stages():
    simulation = Overlapping([FULL], max_tokens=20).overlap(**THREE_STAGES)
    simulation.add(0, 90, max_tokens=1)
    simulation.step()
    simulation.step()
    assert len(simulation.lanes.interactive.running[0].in_flight) == 2
    simulation.drain()
    assert [overlapped for overlapped, _ in simulation.launches] == [False, True, True, True, True]
    simulation.check_answers()


def test_stages_share_the_decoding_sequences_out_over_the_steps_in_flight():
    simulation = Overlapping([FULL]).overlap(**THREE_STAGES)
    for request in range(6):
        simulation.add(request, 3, max_tokens=5)
    simulation.drain()
    decodes = [[work.request for work in works] for _, works in simulation.launches[1:]]
    assert decodes[:9] == [[0, 1], [2, 3], [4, 5]] * 3
    assert all(overlapped for overlapped, _ in simulation.launches[2:11])
    simulation.check_answers()


def test_nothing_that_a_failed_step_published_is_used_again():
    simulation = Overlapping([FULL]).overlap(**GPU)
    simulation.add(0, 70, max_tokens=3)
    simulation.failure = "collect"
    simulation.step()
    simulation.submit(Submit(1, [0] * 70, make_sampling(max_tokens=2), Caller()))
    simulation.drain()
    assert [failure.request for failure in simulation.failures] == [0]
    assert widths(simulation) == [[70], [1, 6], [70], [1]]
    simulation.check_answers()


def test_a_sequence_that_is_about_to_stop_is_not_refused_for_a_block_that_it_never_needs():
    simulation = Overlapping([FULL], slab_blocks=1).overlap(**GPU)
    simulation.memory.fails_beyond = 1
    simulation.add(0, 32, max_tokens=9, stop_token_ids=range(50))
    simulation.drain()
    simulation.check_answers()
