"""Latent attention and the matrices of single heads."""

import random

import pytest
import torch

from engine.kernels.cpu import _native
from engine.kernels.cpu.backend import CpuBackend
from engine.kernels.reference.backend import ReferenceBackend
from tests.engine.kernels.attention_cases import LatentCache, attend, frequencies, latent_case

pytestmark = pytest.mark.usefixtures("one_torch_thread")


def oracle(layer, rows):
    positions, heads = (
        torch.arange(len(rows))[layer.first :],
        rows[layer.first :].double().unflatten(1, (-1, layer.head_size)),
    )
    latents, rotary = heads[:, 0].tensor_split([layer.latent], dim=1)
    latents = latents / (latents.square().mean(1, keepdim=True) + 1e-6).sqrt() * layer.key_norm.weight
    pairs = (rotary[:, ::2], rotary[:, 1::2]) if layer.paired else rotary.chunk(2, 1)
    turned = torch.complex(*pairs) * (1j * (positions[:, None] * frequencies(layer)).double()).exp()
    scores = heads[:, 1:] @ torch.cat([latents, turned.real, turned.imag], dim=1).T * layer.scale
    scores.masked_fill_(positions[:, None, None] < positions, -torch.inf)
    return (scores.softmax(2) @ latents).flatten(1).float()


@pytest.mark.parametrize(
    ("shape", "options", "tolerance"),
    [
        ((5, 38, 10), {}, 1e-4),
        ((50, 2, 2), {"paired": True, "first": 1}, 1e-4),
        ((3, 512, 64), {"paired": True}, 1e-4),
        ((5, 38, 10), {"dtype": torch.bfloat16}, 0.03),
        ((5, 38, 10), {"dtype": torch.float16}, 0.003),
        ((5, 38, 10), {"dtype": torch.int8}, 0.06),
    ],
    ids=str,
)
def test_latent_attention_is_right_and_the_same_in_any_windows_and_on_any_threads(shape, options, tolerance):
    layer, sequences = latent_case(*shape, **options)
    expected = torch.cat([oracle(layer, x) for x in sequences])
    plain = attend(ReferenceBackend(), layer, sequences, [200], LatentCache)
    torch.testing.assert_close(plain, expected, atol=tolerance, rtol=0)
    for isa in _native.instruction_sets():
        whole = attend(CpuBackend(isa, 1, 0), layer, sequences, [999], LatentCache)
        torch.testing.assert_close(whole, expected, atol=tolerance, rtol=0)
        for threads, reserve in (2, 1 << 14), (3, 1 << 18):
            backend = CpuBackend(isa, threads, reserve)
            assert torch.equal(attend(backend, layer, sequences, [1, 1, 2, 5, 70], LatentCache), whole)
    gathered = attend(CpuBackend(isa, 1, 0, fused=False), layer, sequences, [200], LatentCache)
    torch.testing.assert_close(gathered, whole, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("rotary", "paired"), [(0, False), (6, False), (6, True)])
@pytest.mark.parametrize("isa", _native.instruction_sets())
def test_each_head_meets_its_own_matrix_whatever_the_rows_around_it(isa, rotary, paired):
    torch.manual_seed(0)
    weights, x, angles = torch.randn(5, 37, 21), torch.randn(70, 5, 21 + rotary), torch.randn(70, 1, 3)
    expected, rotation = torch.einsum("rhi,hoi->rho", x[..., :21], weights), None
    if rotary:
        pairs = (x[..., 21::2], x[..., 22::2]) if paired else x[..., 21:].chunk(2, 2)
        turned = torch.complex(*pairs) * (1j * angles).exp()
        expected = torch.cat([expected, turned.real, turned.imag], dim=2)
        rotation = torch.cat([angles.cos(), angles.sin()], dim=2)[:, 0]
    for backend in ReferenceBackend(), CpuBackend(isa, 3, 0):
        multiply = backend.head_linear([backend.linear(weight) for weight in weights], rotary, paired)
        whole = multiply(x.flatten(1), rotation)
        torch.testing.assert_close(whole, expected.flatten(1), atol=1e-4, rtol=0)
    for rows in (slice(first, first + random.Random(first).choice([1, 2, 9])) for first in range(0, 60, 7)):
        assert torch.equal(multiply(x.flatten(1)[rows], rotation[rows] if rotary else None), whole[rows])
