import random

import numpy as np
import pytest
import torch

from engine.execution.device_sampler import DeviceSampler
from engine.execution.sampler import Sampler, Turn
from engine.kernels.interface import Draw
from engine.kernels.reference.backend import ReferenceBackend
from engine.messages import Submit
from engine.scheduling.sequence import Sequence
from tests.engine.simulation import make_sampling

REFERENCE = ReferenceBackend()


@pytest.mark.parametrize(("vocabulary", "count"), [(203, 48), (9001, 12)])
def test_draws_are_those_of_the_reference(backend, device, vocabulary, count):
    torch.manual_seed(vocabulary)
    logits, pick = torch.randn(3, vocabulary + 5) * 2, random.Random(vocabulary).choice
    logits[1] = logits[1].round()  # ties, at the peak and at each cut-off
    logits[2, ::3], logits[:, vocabulary:] = -torch.inf, 99
    rules = [[0, 0.3, 1, 1, 5], [0, 0, 2, 40, vocabulary], [1, 1, 0.9, 0.4, 0], [0, 0, 0.05, 1]]
    draws = [Draw(i % 3, *map(pick, rules), random.Random(i).getrandbits(64)) for i in range(count)]
    assert backend.sample(logits.to(device), vocabulary, draws) == REFERENCE.sample(logits, vocabulary, draws)


def test_equal_logits_leave_the_choice_to_the_same_noise(backend, device):
    logits, draws = torch.zeros(1, 4000), [Draw(0, 1.0, 0, 1.0, 0.0, 2**64 - 1 - 2**31 * i) for i in range(8)]
    tokens = backend.sample(logits.to(device), 4000, draws)
    assert tokens == REFERENCE.sample(logits, 4000, draws) and len(set(tokens)) > 4


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_row_with_nan_or_no_token_draws_none(backend, device, temperature):
    logits = torch.zeros(3, 40)
    logits[0, 7], logits[1], logits[2, [21, 30]] = torch.nan, -torch.inf, torch.inf
    draws = [Draw(row, temperature, 3, 0.5, 0.0, 1) for row in range(3)]
    assert backend.sample(logits.to(device), 40, draws) == [-1, -1, 21]


def test_logprobs_count_the_padding_of_the_head_but_never_list_it(backend, device):
    logits, asks = torch.randn(3, 30), [(2, 5, 3), (0, 29, 0), (2, 0, 40)]
    logits[:, 28] = 4
    ours = backend.logprobs(logits.to(device), 25, asks)
    for found, expected in zip(ours, REFERENCE.logprobs(logits, 25, asks), strict=True):
        assert found.value == pytest.approx(expected.value, abs=1e-5)
        assert found.top == [(token, pytest.approx(value, abs=1e-5)) for token, value in expected.top]


def test_penalties_biases_and_masks_choose_as_on_the_host(backend, device, monkeypatch):
    monkeypatch.setattr("engine.execution.device_sampler._ROWS", 16)
    torch.manual_seed(0)
    rng, logits, turns = random.Random(0), torch.randn(4, 16), []
    logits[3, 0] = torch.nan
    for seed in range(40):
        sampling = make_sampling(
            max_tokens=9,
            seed=seed,
            temperature=rng.choice([0, 0, 0.7]),
            top_k=rng.choice([0, 3]),
            presence_penalty=rng.choice([0, -1.0, 1.0]),
            frequency_penalty=rng.choice([0, -0.6]),
            repetition_penalty=rng.choice([1, 1, 0.4, 3.0, 1e-300]),
            logit_bias=rng.choice([{}, {rng.randrange(13): 2.0, 14: 50.0}]),
            stop_token_ids=frozenset(rng.sample(range(16), 8)),
            min_tokens=rng.choice([0, 8]),
        )
        resumed = {seed % 2: rng.choices(range(15), k=5)}
        [sequence] = Sequence.of(Submit(0, rng.choices(range(15), k=4), sampling, resumed=resumed))
        mask = rng.choice([None, np.array([rng.randrange(256) & 0xFE, 0xF2, 0, 0], np.uint8)])
        turns.append(Turn(seed % 4, sequence, rng.choices(range(13), k=2), mask))
    there = logits.to(device, copy=True)
    assert DeviceSampler(backend, 13).draw(there, turns) == Sampler(REFERENCE, 13).draw(logits, turns)
    assert torch.equal(there[:3].cpu(), logits[:3])
