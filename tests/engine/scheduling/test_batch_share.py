"""Batch work beside interactive requests, under the made-up model. A step's time is made up too, from its tokens."""

import itertools
import random
from collections import Counter

import pytest

from cache.layout import AttentionKind, RecurrentKind
from engine.messages import Caller, Submit
from engine.scheduling.batch_share import BatchShare
from engine.scheduling.lanes import Lanes
from tests.engine.simulation import Simulation, check_answers, make_sampling, random_submit

BATCH = Caller(background=True)


class WithLanes(Simulation):
    """Steps the lanes as the engine does. Reading the weights takes as long as ten tokens."""

    def split(self, drafter=None):
        self.lanes = Lanes(self.scheduler.cache, *self.limits, drafter)
        self.share = BatchShare(self.limits[1])
        self.steps, self.ids = [], itertools.count(1000)  # whether each step was batch work's, and its time
        return self

    def submit(self, submit):
        self.scheduler = self.lanes.for_request(submit)
        super().submit(submit)

    def step(self):
        turn = self.share.next_turn(self.lanes.interactive.busy, self.lanes.batch.busy)
        self.scheduler = self.lanes.for_turn(turn)
        self.most_tokens = turn.most_tokens
        schedule = super().step()
        assert schedule.tokens <= (turn.most_tokens or self.limits[1])
        seconds = 10 + schedule.tokens if schedule.chunks else 0
        self.steps.append((turn.is_batch, seconds))
        promoted = self.lanes.end_turn(turn, schedule)
        self.share.observe(turn, seconds, schedule.tokens, self.lanes.batch.busy, promoted)
        return schedule

    def check_progress(self, schedule, live):
        assert schedule.chunks or self.most_tokens or not live

    def held_blocks(self):
        return [block for lane in self.lanes.both for each in lane.running for block in each.tables.blocks()]

    def drain(self):
        while any(lane.busy for lane in self.lanes.both):
            self.step()

    def add(self, prompt_length, max_tokens, caller):
        request = next(self.ids)
        prompt = [request] * prompt_length
        self.submit(Submit(request, prompt, make_sampling(max_tokens=max_tokens), caller, arrival=request))
        return request, 0

    def beside_three_clients(self, lines, most_steps, prompt_length=20):
        """Steps until the lines have ended, while each client asks again at once. It gives the clients' replies."""
        asked, replies = [self.add(prompt_length, 30 + client, Caller()) for client in range(3)], 0
        for _ in range(most_steps):
            if self.finished.issuperset(lines):
                return replies
            self.step()
            for client, request in enumerate(asked):
                if request in self.finished:
                    asked[client], replies = self.add(prompt_length, 30 + client, Caller()), replies + 1
        raise AssertionError("the batch never ends")


@pytest.mark.parametrize("seed", range(150))
def test_batch_work_gives_way_and_still_ends_with_its_own_answers(seed, monkeypatch):
    simulation = WithLanes.at_random(rng := random.Random(seed))
    simulation.split(simulation.scheduler._drafter)
    monkeypatch.setattr("engine.scheduling.batch_share._SHARE", rng.choice([1 / 8, 0.7]))
    monkeypatch.setattr("engine.scheduling.lanes._STALLED_TURNS", rng.choice([1, 8]))
    monkeypatch.setattr("engine.scheduling.lanes._STEPS_ALONE", rng.choice([1, 32]))
    stems = [[rng.randrange(50) for _ in range(200)] for _ in range(2)]
    for request in range(14):
        simulation.submit(random_submit(rng, simulation, stems, request, background=rng.random() < 0.6))
        for _ in range(rng.choice([0, 1, 5, 30])):
            simulation.step()
    simulation.drain()
    check_answers(simulation)


@pytest.mark.parametrize(("blocks", "preempted"), [(12, 0), (8, 1)])
def test_an_interactive_request_starts_at_once_and_takes_batch_blocks_only_if_it_needs_them(blocks, preempted):
    simulation = WithLanes([AttentionKind(64)], blocks, max_sequences=2).split()
    for request in range(3):
        simulation.submit(Submit(request, [request] * 100, make_sampling(max_tokens=20), BATCH))
    simulation.step()
    simulation.submit(Submit(9, [9] * 100, make_sampling(max_tokens=3)))
    assert [[chunk.sequence.request for chunk in simulation.step().chunks] for _ in range(4)] == [[9]] * 3 + [[0, 1]]
    assert simulation.lanes.batch.preemptions == preempted


@pytest.mark.parametrize("slots", [3, 64])
def test_beside_steady_clients_a_batch_ends_in_an_eighth_of_the_time_and_in_short_steps(slots):
    simulation = WithLanes([AttentionKind(64)], max_sequences=slots).split()
    simulation.beside_three_clients([simulation.add(60, 10, BATCH) for _ in range(20)], most_steps=2500)
    time = Counter()
    for is_batch, seconds in simulation.steps:
        time[is_batch] += seconds
    assert 0.11 < time[True] / time.total() <= 0.125
    assert max(seconds for is_batch, seconds in simulation.steps if is_batch) <= 3 * (10 + 3)
    assert not any(first and second for (first, _), (second, _) in itertools.pairwise(simulation.steps))
    assert not simulation.lanes.interactive.preemptions
    simulation.drain()
    check_answers(simulation)


@pytest.mark.parametrize("kinds", [[AttentionKind(64)], [AttentionKind(64), RecurrentKind(1024, 4)]], ids=len)
def test_lines_that_never_find_room_beside_steady_clients_still_end_and_the_clients_go_on(kinds):
    blocks = Simulation(kinds).layout.peak_blocks(160) + 1
    simulation = WithLanes(kinds, blocks).split()
    lines = [simulation.add(130, 25, Caller(tenant, background=True)) for tenant in "aab"]
    replies = simulation.beside_three_clients(lines, most_steps=3000, prompt_length=40)
    assert replies > 3 * len(lines)
    simulation.drain()
    check_answers(simulation)


def test_a_promoted_line_rejoins_its_batch_when_the_clients_have_left():
    simulation = WithLanes([AttentionKind(64)], 5).split()
    client = simulation.add(30, 130, Caller())
    line = simulation.add(100, 50, BATCH)
    while simulation.lanes.batch.busy:
        simulation.step()
    assert client not in simulation.finished
    while not simulation.lanes.batch.busy:
        simulation.step()
    assert line not in simulation.finished and [each.caller for each in simulation.lanes.batch.waiting] == [BATCH]
    simulation.drain()
    check_answers(simulation)
