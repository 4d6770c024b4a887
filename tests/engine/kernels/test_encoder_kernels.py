"""What encoders and vision towers need of every instruction set, against plain torch."""

import pytest
import torch
from torch.nn import functional

from engine.kernels.cpu import _native
from engine.kernels.cpu.backend import CpuBackend
from engine.kernels.interface import Norm
from engine.kernels.scratch_cache import ScratchCache, whole_attention

pytestmark = pytest.mark.parametrize("instruction_set", _native.instruction_sets())


def test_the_layer_norm_and_the_exact_gelu_are_torchs(instruction_set):
    torch.manual_seed(0)
    backend, x, weight, bias = (
        CpuBackend(instruction_set, 2, 0),
        torch.randn(9, 77) * 4 + 30,
        torch.rand(77),
        torch.rand(77),
    )
    expected = functional.layer_norm(x, (77,), weight, bias, 1e-6)
    torch.testing.assert_close(backend.layer_norm(x, Norm(weight, 1e-6), bias), expected, atol=1e-5, rtol=0)
    x = torch.linspace(-12, 12, 4004).view(52, 77)
    torch.testing.assert_close(backend.activate(x, "ungated_gelu"), functional.gelu(x), atol=2e-6, rtol=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_every_token_sees_all_of_its_own_input_across_splits_and_threads(instruction_set, dtype, tolerance):
    torch.manual_seed(0)
    lengths, layer = [1, 700, 33, 256], whole_attention(4, 2, 32, 0.2, dtype)
    qkv, results = torch.randn(sum(lengths), 8 * 32), []
    for threads in (1, 3):
        backend = CpuBackend(instruction_set, threads, 1 << 20, int16_attention=instruction_set.startswith("avx"))
        batch = ScratchCache(4 * 32 * dtype.itemsize).batch([[0] * length for length in lengths], both_ways=True)
        backend.rope_and_store(qkv, None, layer, batch)
        results.append(backend.attention(qkv, layer, batch))
        rows = batch.first_rows[:-1]
        assert torch.equal(backend.attention(qkv[rows], layer, batch.only(rows)), results[0][rows])
    for own, result in zip(qkv.split(lengths), results[1].split(lengths), strict=True):
        heads = own.view(len(own), 8, 32).transpose(0, 1).split([4, 2, 2])
        expected = functional.scaled_dot_product_attention(*heads, scale=0.2, enable_gqa=True)
        torch.testing.assert_close(result, expected.transpose(0, 1).flatten(1), atol=tolerance, rtol=0)
    assert torch.equal(*results)
