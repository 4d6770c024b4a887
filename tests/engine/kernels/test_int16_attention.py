"""Attention in 16-bit integers, against its equation in float64 and against a cache of bfloat16."""

import dataclasses

import pytest
import torch

from cache.layout import LayerPlace
from engine.kernels.cpu import _native
from engine.kernels.cpu.backend import CpuBackend
from engine.kernels.interface import AttentionLayer
from engine.kernels.reference.backend import ReferenceBackend
from tests.engine.kernels.attention_cases import Cache, LatentCache, attend, attention_case, latent_case

pytestmark = pytest.mark.usefixtures("one_torch_thread")

SHAPES = [
    {"heads": 3, "kv_heads": 1, "head_size": 64},
    {"heads": 2, "kv_heads": 2, "head_size": 16, "window": 1},
    {"heads": 10, "kv_heads": 2, "head_size": 80, "window": 45, "softcap": 3.0, "norms": True},
    {"heads": 2, "kv_heads": 1, "head_size": 512, "window": 300},
    {"heads": 50, "kv_heads": 1, "head_size": 48, "sinks": torch.linspace(-3, 9, 50)},
]


@pytest.fixture(params=[isa for isa in _native.instruction_sets() if isa.startswith("avx")])
def isa(request):
    torch.manual_seed(0)
    return request.param


def words(isa, threads=1, reserve=0):
    return CpuBackend(isa, threads, reserve, int16_attention=True)


def check(isa, layer, sequences, kind=Cache):
    def error(outputs):
        return (outputs - exact).norm()

    exact = attend(ReferenceBackend(), dataclasses.replace(layer, dtype=torch.float32), sequences, [200], kind)
    whole, floats = (attend(each, layer, sequences, [999], kind) for each in (words(isa), CpuBackend(isa, 1, 0)))
    assert not torch.equal(whole, floats) or layer.window == 1
    assert error(whole) < error(floats) * (1.01 if layer.dtype == torch.int8 else 0.3)
    for threads, reserve in (2, 1 << 15), (3, 1 << 19):
        assert torch.equal(attend(words(isa, threads, reserve), layer, sequences, [1, 1, 2, 5, 70], kind), whole)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8])
@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: str(shape["head_size"]))
def test_it_loses_less_than_the_cache_does_and_is_the_same_in_any_windows(isa, dtype, shape):
    check(isa, *attention_case(dtype, **shape))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8])
@pytest.mark.parametrize("shape", [(5, 96, 32), (20, 512, 64)], ids=str)
def test_so_does_latent_attention_whose_rotated_part_is_far_larger(isa, dtype, shape):
    layer, sequences = latent_case(*shape, dtype=dtype, paired=True, first=1)
    for rows in sequences:
        heads = rows.unflatten(1, (-1, layer.head_size))
        heads[:, 0, layer.latent :] *= 100
        heads[:, 1:, layer.latent :] /= 100
    check(isa, layer, sequences, LatentCache)


def test_tokens_of_very_different_sizes_each_keep_their_digits(isa):
    layer, sequences = attention_case(torch.bfloat16, heads=2, kv_heads=1, head_size=32, window=1)
    values = sequences[3][:, -32:]
    values *= torch.logspace(-25, 25, len(values))[:, None]
    outputs = attend(words(isa), layer, sequences[3:], [999])[:, :32]
    assert ((outputs - values).abs().amax(1) < 3e-4 * values.abs().amax(1)).all()


@pytest.mark.parametrize("spread", [1, 64])
def test_no_sum_overflows_when_every_token_points_the_same_way(isa, spread):
    layer = AttentionLayer(1, 1, 64, 1e-3, torch.bfloat16, LayerPlace(0, 128))
    for size in torch.linspace(1, 2, 9):  # a scale is a power of two, so some of these fill its range
        rows = torch.zeros(256, 3, 64)
        rows[:, :, -spread:] = size * 1.4128
        sequences = [rows.flatten(1)]
        torch.testing.assert_close(attend(words(isa), layer, sequences, [999]), rows[:, 2], rtol=3e-3, atol=3e-4)


@pytest.mark.parametrize("broken", [torch.nan, torch.inf])
@pytest.mark.parametrize("part", range(3), ids=["query", "key", "value"])
def test_a_number_that_is_not_finite_shows_in_the_rows_that_see_it_and_in_no_other(isa, part, broken):
    layer, sequences = attention_case(torch.bfloat16, heads=1, kv_heads=1, head_size=32, window=3)
    sequences[1][20, 32 * part + 31] = broken
    finite = attend(words(isa), layer, sequences[1:2], [999]).isfinite().all(1)
    assert (~finite).nonzero().flatten().tolist() == ([20, 21, 22] if part else [20])


def test_heads_that_fill_no_whole_strips_stay_in_floats(isa):
    layer, sequences = attention_case(torch.bfloat16, heads=2, kv_heads=1, head_size=24)
    ours, floats = (attend(each, layer, sequences, [999]) for each in (words(isa), CpuBackend(isa, 1, 0)))
    assert torch.equal(ours, floats)
