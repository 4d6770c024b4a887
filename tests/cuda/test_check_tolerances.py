"""The self-check's bounds in bfloat16 at a published width. The interpreter lacks that type, so torch stands in."""

import pytest
import torch

from engine.kernels.interface import Norm, Routing
from engine.kernels.reference.backend import ReferenceBackend, activated
from engine.kernels.reference.experts import route
from engine.kernels.weight import Codes, Quantized
from engine.models.checkpoints.gguf.formats import FORMATS
from engine.startup.checks.findings import Findings, KernelError, Limits, randoms
from engine.startup.checks.grouped import _clear_logits
from engine.startup.checks.host_matrix import HostMatrix
from engine.startup.checks.matrices import Call, MatrixSample
from engine.startup.checks.row_cases import check_rows

HOST = torch.device("cpu")
ROWS, INPUTS = 256, 4096
LIMITS = Limits(step_tokens=13, context=1, dtype=torch.bfloat16)


def outlying_codes():
    """A matrix in Q4_K's parts, with a few weights that are hundreds of times the others, as real models have."""
    weights = randoms()(ROWS, INPUTS) / 50
    weights[::7, 5] = -9
    weights[3] = 0
    low, high = weights.view(ROWS, -1, 32).aminmax(dim=2)
    steps = (high - low) / 15
    scales, offsets = (each.abs().view(ROWS, -1, 8).amax(2).div(63).half() for each in (steps, low))

    def fine(values, coarse):
        return (values / coarse.float().repeat_interleave(8, 1)).nan_to_num().round().to(torch.int8)

    codes = ((weights.view(ROWS, -1, 32) - low[..., None]) / steps[..., None]).nan_to_num().round().to(torch.uint8)
    return Codes(codes.flatten(1), scales, offsets, fine(steps, scales), fine(low, offsets))


def in_bfloat16(codes, gate):
    """A product that rounds wherever a kernel may: each factor, each weight, the rows and the result."""

    def factors(coarse, fine):
        return (coarse.float().repeat_interleave(8, 1) * fine).bfloat16().repeat_interleave(32, 1)

    scales, offsets = factors(codes.scales, codes.fine_scales), factors(codes.offsets, codes.fine_offsets)
    weights = (codes.codes * scales.float() + offsets.float()).bfloat16().float()

    def multiply(x, norm):
        y = ReferenceBackend().norm(x, norm).bfloat16().float() @ weights.T
        return (activated(y, gate) if gate else y).bfloat16()

    return multiply


def check(served, gate):
    stored = outlying_codes()
    weight = Quantized(FORMATS["Q4_K"], (ROWS, INPUTS), lambda start, stop: Codes(*(f[start:stop] for f in stored)))
    sample = MatrixSample(in_bfloat16(served(stored), gate), HostMatrix(weight, None, gate, None, HOST))
    sample.uses.calls[Call(torch.float32, normed=True, adds=False)] = Norm(randoms()(INPUTS).exp(), 1e-6)
    [case] = sample.cases(LIMITS, HOST)
    check_rows(case, LIMITS, HOST, Findings())


def one_nibble_in_a_block(codes):
    wrong = codes.codes.clone()
    wrong[:, 255::256] = wrong[:, 254::256]
    return codes._replace(codes=wrong)


def one_scale_in_a_row(codes):
    wrong = codes.fine_scales.clone()
    wrong[:, -1] = wrong[:, -2]
    return codes._replace(fine_scales=wrong)


def all_scales_by_a_few_hundredths(codes):
    return codes._replace(scales=codes.scales * 1.03, offsets=codes.offsets * 1.03)


@pytest.mark.parametrize("gate", [None, "silu"])
def test_rounding_passes_and_a_wrong_nibble_or_scale_does_not(gate):
    check(lambda codes: codes, gate)
    for fault in one_nibble_in_a_block, one_scale_in_a_row, all_scales_by_a_few_hundredths:
        with pytest.raises(KernelError, match="256 by 4096 in Q4_K"):
            check(fault, gate)


def test_the_experts_are_chosen_by_a_margin_even_where_a_bias_makes_ties_likely():
    routing = Routing(experts=256, chosen=8, scoring="sigmoid", groups=8, kept_groups=4)
    bias = 7 + randoms()(256) / 20
    logits = _clear_logits(routing, bias, expert_weights=1 << 25)[:, :-1]
    chosen = route(logits, routing, bias, None)[0].sort(1).values
    for seed in range(20):
        noise = torch.randn(256, generator=torch.Generator().manual_seed(seed)) * 2e-6  # four steps of a float32 at 7
        assert torch.equal(route(logits, routing, bias + noise, None)[0].sort(1).values, chosen)
    assert {0, 255} <= set(chosen.flatten().tolist())
