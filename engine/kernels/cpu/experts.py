"""A layer's experts, as one call of the native kernels."""

import torch

from engine.kernels.cpu import _native
from engine.kernels.cpu.device import CpuDevice, address
from engine.kernels.cpu.linear import CpuLinear
from engine.kernels.interface import Linear, Routing


class CpuExperts:
    """One layer's `RoutedExperts` on the CPU."""

    def __init__(
        self,
        device: CpuDevice,
        experts: list[tuple[Linear, Linear]],
        routing: Routing,
        bias: torch.Tensor | None,
        scales: torch.Tensor | None,
    ) -> None:
        self._device = device
        self._owned = (experts, bias, scales)  # the mixture points into them
        self._mixture = _native.Mixture(
            routing.chosen,
            routing.groups,
            routing.kept_groups,
            routing.scoring == "sigmoid",
            routing.normalize,
            routing.eps,
            routing.scale,
            address(bias),
            address(scales),
        )
        for up, down in experts:
            assert isinstance(up, CpuLinear) and isinstance(down, CpuLinear)
            self._mixture.add(up.matrices, *down.matrices)

    def __call__(
        self,
        x: torch.Tensor,
        logits: torch.Tensor,
        shared: torch.Tensor | None = None,
        add_to: torch.Tensor | None = None,
    ) -> torch.Tensor:
        out = self._device.empty(*x.shape) if add_to is None else add_to
        inputs = x.data_ptr(), len(x), logits.data_ptr(), address(shared)
        self._device.experts(self._mixture, *inputs, out.data_ptr(), add_to is not None)
        return out
