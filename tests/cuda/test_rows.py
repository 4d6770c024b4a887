import pytest
import torch

from engine.kernels.interface import Norm
from engine.kernels.reference.backend import ReferenceBackend
from tests.cuda.row_calls import row_calls

TYPES = {torch.float32: 1e-5, torch.float16: 2e-3} | ({torch.bfloat16: 2e-2} if torch.cuda.is_available() else {})


def assert_close(ours, theirs, tolerance):
    assert ours.shape == theirs.shape
    assert (ours.cpu() - theirs).abs().max() <= tolerance * theirs.abs().max()


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("kind", [{}, {"gate": "silu"}, {"gate": "gelu_tanh"}, {"for_attention": True}], ids=str)
def test_a_linear_layer_with_its_norm_agrees_with_the_reference(backend, device, dtype, biased, kind):
    torch.manual_seed(0)
    x, scale, weight = torch.randn(3, 52) * 1e5, torch.randn(52), (torch.randn(2 * 1031, 52) / 4).to(dtype)
    bias = torch.randn(len(weight)) if biased else None
    ours = backend.linear(weight, bias, **kind)(x.to(device), Norm(scale.to(device), 1e-6))
    assert ours.dtype == (dtype if kind else torch.float32)
    assert_close(ours, ReferenceBackend().linear(weight, bias, **kind)(x, Norm(scale, 1e-6)), TYPES[dtype])


@pytest.mark.parametrize("dtype", TYPES)
def test_the_residual_may_exceed_the_range_of_the_weights_type(backend, device, dtype):
    residual = torch.full((2, 8), 1e6, device=device)
    linear = backend.linear(torch.full((8, 16), 256.0, dtype=dtype))
    assert linear(torch.full((2, 16), 64.0, device=device), add_to=residual) is residual
    assert residual.unique().tolist() == [1e6 + 2**18]


def test_the_norm_adds_to_the_residual_and_survives_a_row_of_zeros(backend, device):
    x, scale, residual = torch.randn(3, 1100), torch.randn(1100), torch.randn(3, 1100)
    x[1] = 0
    ours = backend.norm(x.to(device), Norm(scale.to(device), 1e-2), add_to=residual.to(device, copy=True))
    assert_close(ours, ReferenceBackend().norm(x, Norm(scale, 1e-2), add_to=residual), 1e-5)


def test_no_rows_give_no_rows(backend, device):
    linear, norm = (
        backend.linear(torch.ones(8, 4).half(), gate="silu"),
        Norm(torch.ones(4, device=device), 1e-6),
    )
    assert linear(torch.empty(0, 4, device=device), norm).shape == (0, 4)


def test_activations_scales_layer_norms_and_rotations_agree_with_the_reference(backend):
    expected = row_calls(ReferenceBackend(), slice(None), torch.float64)
    for name, found in row_calls(backend, slice(None)).items():
        torch.testing.assert_close(found.cpu(), expected[name].float(), rtol=2e-5, atol=1e-5, msg=name)


def test_those_give_a_row_the_same_bits_alone_as_among_others(backend):
    together = row_calls(backend, slice(None))
    for name, alone in row_calls(backend, slice(1, 2)).items():
        assert torch.equal(alone, together[name][1:2]), name
