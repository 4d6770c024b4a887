"""Attention with gates, sinks, normed values and positions that no token sees, against its equation in float64."""

import pytest
import torch

from cache.layout import LayerPlace
from engine.kernels.cpu import _native
from engine.kernels.cpu.backend import CpuBackend
from engine.kernels.interface import AttentionLayer, Norm
from engine.kernels.reference.backend import ReferenceBackend
from tests.engine.kernels.attention_cases import attend

pytestmark = pytest.mark.usefixtures("one_torch_thread")

HEADS, KV_HEADS, SIZE = 6, 2, 22
OPTIONS = [
    {"gated": True},
    {"gated": True, "window": 45},
    {"first": 1},
    {"first": 1, "window": 45},
    {"gated": True, "first": 260},
    {"sinks": torch.linspace(-30, 30, HEADS)},
    {"sinks": torch.linspace(-2, 3, HEADS), "window": 45},
    {"projected": 1, "value_norm": Norm(torch.linspace(1, 2, SIZE), 1e-6)},
]


def attention_case(options):
    torch.manual_seed(0)
    norms = {name: Norm(torch.rand(SIZE) + 0.5, 1e-6) for name in ("query_norm", "key_norm")}
    layer = AttentionLayer(HEADS, KV_HEADS, SIZE, 0.3, torch.float32, LayerPlace(0, 128), **norms, **options)
    width = (HEADS * (1 + layer.gated) + layer.projected * KV_HEADS) * SIZE
    return layer, [torch.randn(layer.first + length, width) for length in (1, 33, 530)]


def oracle(layer, rows):
    """For the rows from `first` on."""
    positions, half = torch.arange(len(rows))[layer.first :], SIZE * 3 // 8
    heads = rows[layer.first :].double().unflatten(1, (-1, SIZE))
    queries, gates, keys = heads.tensor_split([HEADS, HEADS * (1 + layer.gated)], dim=1)
    keys, values = keys[:, :KV_HEADS], keys[:, -KV_HEADS:]
    angles = (positions[:, None, None] * torch.logspace(0, -4, half)).double()

    def normed(x, norm):
        return x / (x.square().mean(2, keepdim=True) + norm.eps).sqrt() * norm.weight if norm else x

    def prepared(x, norm):
        x = normed(x, norm)
        turned = torch.complex(x[..., :half], x[..., half : 2 * half]) * (1j * angles).exp()
        return torch.cat([turned.real, turned.imag, x[..., 2 * half :]], dim=2)

    keys, values = (
        x.repeat_interleave(HEADS // KV_HEADS, 1)
        for x in (prepared(keys, layer.key_norm), normed(values, layer.value_norm))
    )
    scores = torch.einsum("qhd,khd->hqk", prepared(queries, layer.query_norm), keys) * layer.scale
    distance = positions[:, None] - positions
    scores[:, (distance < 0) | (distance >= (layer.window or len(rows)))] = -torch.inf
    sinks = 0 if layer.sinks is None else layer.sinks.double().exp()[:, None, None]
    result = torch.einsum("hqk,khd->qhd", scores.exp() / (scores.exp().sum(2, keepdim=True) + sinks), values)
    return (result * gates.sigmoid() if layer.gated else result).flatten(1).float()


@pytest.mark.parametrize("options", OPTIONS, ids=" ".join)
def test_attention_is_right_and_the_same_in_any_windows_and_on_any_threads(options):
    layer, sequences = attention_case(options)
    expected = torch.cat([oracle(layer, x) for x in sequences])
    torch.testing.assert_close(attend(ReferenceBackend(), layer, sequences, [200]), expected, atol=1e-4, rtol=1e-4)
    for isa in _native.instruction_sets():
        whole = attend(CpuBackend(isa, 1, 0), layer, sequences, [999])
        torch.testing.assert_close(whole, expected, atol=1e-4, rtol=1e-4)
        for threads, reserve in (2, 1024), (3, 1 << 16):  # a small workspace makes many waves
            assert torch.equal(attend(CpuBackend(isa, threads, reserve), layer, sequences, [1, 1, 2, 5, 70]), whole)
