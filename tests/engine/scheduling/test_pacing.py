"""A long prompt beside streams, on made-up clocks."""

import random
from collections import deque
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

import pytest

from engine.scheduling.pacing import PromptPace

PROMPT = 8000
SIZES = [32, *range(64, 512, 64), 512, 640, 768, 896, 1024, 1280, 1536, 1792, 2048]


class Device(NamedTuple):
    usual: float  # the seconds of a decode step
    seconds: Callable[[int], float]  # of a step with a prompt, by its rows, at the prompt's start
    sizes: list[int]
    lag: int  # steps that are scheduled before one's length is known

    def step(self, rows, tokens, position):
        if tokens <= (17 if self.sizes else 1):
            return self.usual
        size = min([size for size in self.sizes if size >= rows], default=rows)
        fixed = self.seconds(0)
        return max(self.usual, fixed + (self.seconds(size) - fixed) * (1 + 0.3 * position / PROMPT))

    def alone(self):
        return sum(self.step(2000, 2000, position) for position in range(0, PROMPT, 2000))


def gpu(usual, fixed, row, experts=0.0):
    """`experts` is the time that it takes to read them all, which some 50 rows come to."""
    return Device(usual, lambda rows: fixed + rows * row + experts * (1 - 0.94**rows), SIZES, lag=1)


GPUS = {
    "a large card": gpu(0.004, 0.004, 0.00004),
    "a slow host": gpu(0.005, 0.035, 0.00012),
    "a very slow host": gpu(0.005, 0.078, 0.00012),
    "experts": gpu(0.003, 0.003, 0.00002, experts=0.007),
    "a small card": gpu(0.016, 0.010, 0.0005),
}
CPUS = {
    "bound by memory": Device(0.04, lambda rows: rows * 0.005, [], lag=0),
    "with a fixed cost": Device(0.02, lambda rows: 0.015 + rows * 0.002, [], lag=0),
}


def read_prompt(device, noise=0.0, seed=0, decoding=lambda: 1, pace=None):
    """Returns each step's pause and its rows. With noise, one step in twenty also takes twice as long."""
    pace, rng = pace or PromptPace(device.sizes), random.Random(seed)
    pace.observe(device.usual, decoding(), 0)
    position, pauses, widths, unseen = 0, [], [], deque()
    while position < PROMPT:
        streams = decoding()
        tokens = min(pace.allowance, PROMPT - position, 2048 - streams)
        pauses.append(device.step(tokens + streams, tokens, position))
        widths.append(tokens + streams)
        disturbed = pauses[-1] * rng.uniform(1 - noise, 1 + noise) * (2 if noise and rng.random() < 0.05 else 1)
        unseen.append((disturbed, tokens + streams, tokens))
        if len(unseen) > device.lag:
            pace.observe(*unseen.popleft())
        position += tokens
    return pauses, widths


@pytest.mark.parametrize("name", GPUS)
@pytest.mark.parametrize("noise", [0.0, 0.15])
def test_on_a_gpu_a_prompt_beside_a_stream_is_not_much_slower_than_alone_and_no_pause_is_long(name, noise):
    device = GPUS[name]
    aim = 3 * max(device.usual, device.seconds(64))
    runs = [read_prompt(device, noise, seed)[0] for seed in range(20)]
    assert median(map(sum, runs)) < 2.5 * device.alone() and max(map(sum, runs)) < 4 * device.alone()
    assert max(map(median, runs)) < 1.1 * aim and max(map(max, runs)) < 2 * aim


def test_taking_the_fixed_cost_for_a_cost_of_each_row_would_be_several_times_as_slow():
    device = GPUS["a slow host"]
    assert sum(read_prompt(device, pace=PromptPace())[0]) > 2 * sum(read_prompt(device)[0])


def test_a_chunk_fills_a_size_together_with_the_most_drafts_of_late():
    rows = iter([40, 33, 36] * PROMPT)
    _, widths = read_prompt(GPUS["a large card"], decoding=lambda: next(rows))
    padding = [min(size for size in SIZES if size >= width) - width for width in widths[:-1]]
    assert set(padding) == {0, 4, 7}


def test_where_rows_are_what_costs_a_gpus_pause_stays_at_three_usual_steps():
    pauses, _ = read_prompt(gpu(0.02, 0.002, 0.0002))
    assert 0.04 < median(pauses) <= max(pauses) < 0.063


@pytest.mark.parametrize("name", CPUS)
def test_on_a_cpu_noise_leaves_the_pause_near_three_usual_steps(name):
    device = CPUS[name]
    pauses, _ = read_prompt(device, noise=0.15)
    assert 2.5 * device.usual < median(pauses) < 3.3 * device.usual and max(pauses) < 4.2 * device.usual
