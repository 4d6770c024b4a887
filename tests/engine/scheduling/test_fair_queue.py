"""Priorities within a tenant, and fair shares between tenants, against the made-up model."""

from collections import Counter

import pytest

from engine.messages import Submit
from engine.sampling import Sampling
from tests.engine.simulation import FULL, Simulation, submit


def served(schedule):
    return Counter(chunk.sequence.caller.tenant for chunk in schedule.chunks)


def test_lower_priorities_start_first_and_equal_ones_as_they_arrived():
    simulation = Simulation([FULL], max_sequences=1)
    for request, priority in enumerate([0, 5, -1, 0, -1]):
        submit(simulation, request, [request], priority=priority, max_tokens=2)
    simulation.drain()
    assert list(simulation.cached_tokens) == [2, 4, 0, 3, 1]


def test_the_newest_of_the_lowest_priority_is_preempted():
    simulation = Simulation([FULL], blocks=5)
    for request, priority in enumerate([1, 1, 0]):
        submit(simulation, request, [request] * (30 + request), priority=priority, max_tokens=9)
        simulation.step()
    simulation.step()
    assert [sequence.request for sequence in simulation.scheduler.waiting] == [1]


@pytest.mark.parametrize(
    ("limits", "requests", "length", "n"),
    [
        pytest.param({}, 30, 5, 1, id="slots"),
        pytest.param({}, 2, 5, 40, id="choices"),
        pytest.param({"blocks": 12}, 30, 70, 1, id="blocks"),
        pytest.param({"max_tokens": 16}, 30, 900, 1, id="prompt tokens"),
    ],
)
def test_a_tenant_behind_a_flood_of_the_highest_priority_is_served_at_once(limits, requests, length, n):
    simulation = Simulation([FULL], context=1000, **limits)
    for request in range(requests):
        submit(simulation, request, [request] * length, "flood", -99, max_tokens=100, n=n)
    for _ in range(3):
        simulation.step()
    submit(simulation, 99, range(16), "late", 99, max_tokens=3)
    for _ in range(4):
        simulation.step()
    assert simulation.finished == {(99, 0)}


def test_two_floods_settle_at_half_the_slots_each_without_recomputing():
    simulation = Simulation([FULL])
    for request in range(40):
        submit(simulation, request, [request], "a" if request < 20 else "b", max_tokens=100)
        simulation.step()
    assert [served(simulation.step()) for _ in range(20)] == [{"a": 4, "b": 4}] * 20
    assert simulation.scheduler.preemptions == 0


def test_two_floods_settle_at_half_the_blocks_each_and_stay_there():
    simulation = Simulation([FULL], blocks=16, max_sequences=64)
    for request in range(10):
        submit(simulation, request, [request] * 97, "large", max_tokens=30)
    simulation.step()
    for request in range(10, 40):
        submit(simulation, request, [request], "small", max_tokens=30)
    assert [served(simulation.step()) for _ in range(25)][10:] == [{"large": 2, "small": 8}] * 15
    assert simulation.scheduler.preemptions == 2


@pytest.mark.parametrize("limits", [{"max_sequences": 1}, {"blocks": 4}])
def test_tenants_alternate_where_only_one_sequence_fits(limits):
    simulation = Simulation([FULL], **limits)
    for request, tenant in enumerate("aaabbb"):
        submit(simulation, request, [request] * 60, tenant, max_tokens=60)
    order = []
    while len(order) < 6:
        simulation.step()
        order += [request for request, _ in simulation.finished if request not in order]
    assert order == [0, 3, 1, 4, 2, 5]


def test_a_prefix_is_found_only_within_its_scope():
    simulation = Simulation([FULL], blocks=20)
    for request, tenant in enumerate("abab"):
        submit(simulation, request, range(70), tenant, max_tokens=1)
        simulation.drain()
    assert simulation.cached_tokens == {0: 0, 1: 0, 2: 64, 3: 64}


def test_a_request_that_is_sent_again_keeps_its_place():
    simulation = Simulation([FULL], max_sequences=1)
    for request, arrival in [(5, 3), (6, 1)]:
        simulation.submit(Submit(request, [1, 2], Sampling(max_tokens=1), arrival=arrival))
    assert [chunk.sequence.request for chunk in simulation.step().chunks] == [6]
