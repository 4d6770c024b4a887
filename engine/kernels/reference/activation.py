"""The activations, in plain torch on any device."""

import torch
from torch.nn import functional

from engine.kernels.interface import CLAMP, CLAMPED_SLOPE, UNGATED, Activation


def _gated(activation: Activation, gate: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    if activation == "clamped_silu":
        gate = gate.clamp(max=CLAMP)
        return gate * (CLAMPED_SLOPE * gate).sigmoid() * (x.clamp(-CLAMP, CLAMP) + 1)
    return (functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh")) * x


def activated(x: torch.Tensor, activation: Activation) -> torch.Tensor:
    if activation not in UNGATED:
        return _gated(activation, *x.chunk(2, dim=1))
    if activation == "relu2":
        return x.relu().square()
    return functional.gelu(x, approximate="none" if activation == "ungated_gelu" else "tanh")
