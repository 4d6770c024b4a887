"""Runs the probe on a model without its weights, so that a plan refuses what a start would.

python -m engine.models.generic.rehearsal CONTEXT < SPEC
"""

import sys
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, cast

import msgspec
import torch

from config.errors import StartupError
from engine.kernels.interface import Backend
from engine.models.generic.building import empty_model, parse_config
from engine.models.generic.packing import matrices, pack
from engine.models.generic.probe import probe
from engine.models.generic.split import SplitModel
from engine.models.rope import pin_long_rope
from engine.models.spec import ModelSpec

_MOST_UNPACKED = 1 << 28  # parameters outside the packed matrices, which a rehearsal has to hold


@dataclass(frozen=True)
class _MadeUpMatrix:
    """A `Linear` that takes no memory: each output is one input times a number of its own."""

    outputs: int
    inputs: int

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        outputs = torch.arange(self.outputs)
        return x[:, outputs % self.inputs] * outputs.cos()

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        return ((tokens[:, None] + 1) * torch.arange(1, self.inputs + 1)).sin()


def rehearse(spec: ModelSpec, context: int) -> None:
    """Runs the probe with made-up weights. It does nothing for a model whose unpacked parameters are too many."""
    assert spec.generic is not None
    config = parse_config(spec.generic.config, spec.generic.code)
    pin_long_rope(config, context)
    model = empty_model(config, spec.generic.code).eval().requires_grad_(False)
    packed = {matrix.parameter for matrix in matrices(model)}
    if sum(each.numel() for each in model.parameters() if each not in packed) > _MOST_UNPACKED:
        return
    _fill(model, packed)
    backend = SimpleNamespace(
        abilities=SimpleNamespace(keeps_quantized=True),
        torch_device=torch.device("cpu"),
        linear=lambda weight, *_, **__: _MadeUpMatrix(*weight.shape),
    )
    pack(model, torch.float32, cast(Backend, backend))
    with torch.inference_mode():
        probe(SplitModel(model), spec, context, 1e-3)


def _fill(model: Any, packed: set[torch.Tensor]) -> None:
    """Gives buffers the values that transformers computes for them, and unpacked parameters seeded values near 1."""
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
        module._is_hf_initialized = False
    model.initialize_weights()
    generator = torch.Generator().manual_seed(0)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if parameter not in packed:
                values = torch.rand(parameter.shape, generator=generator) + 0.5
                setattr(module, name, torch.nn.Parameter(values, requires_grad=False))


if __name__ == "__main__":
    try:
        rehearse(msgspec.json.decode(sys.stdin.read(), type=ModelSpec), int(sys.argv[1]))
    except StartupError as error:
        sys.exit(str(error))
