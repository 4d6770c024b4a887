"""A layer's experts, and each head's own matrix. Rows are routed and sorted on the device, so a graph can hold it."""

import torch

from engine.kernels.cuda.activation import activated
from engine.kernels.cuda.matrices.linear import rounded, stacked
from engine.kernels.cuda.matrices.products import apart, grouped
from engine.kernels.interface import Linear, Routing
from engine.kernels.reference.experts import route
from engine.kernels.reference.latent import rotated


class CudaExperts:
    """One layer's `RoutedExperts` on the GPU."""

    def __init__(
        self,
        experts: list[tuple[Linear, Linear]],
        routing: Routing,
        bias: torch.Tensor | None,
        scales: torch.Tensor | None,
    ) -> None:
        self._up, first = stacked([up for up, _ in experts])
        self._down, _ = stacked([down for _, down in experts])
        self._dtype = first.dtype
        self._gate = first.gate
        self._routing = routing
        self._bias = bias
        self._scales = scales

    def __call__(
        self,
        x: torch.Tensor,
        logits: torch.Tensor,
        shared: torch.Tensor | None = None,
        add_to: torch.Tensor | None = None,
    ) -> torch.Tensor:
        routing = self._routing
        chosen, weights = route(logits[:, : routing.experts], routing, self._bias, self._scales)
        groups = apart(chosen[0]) if len(x) == 1 else grouped(chosen.flatten(), routing.experts)
        inner = self._up(rounded(x, None, self._dtype), groups, routing.chosen)
        assert self._gate
        results = self._down(activated(inner, None, self._gate, self._dtype), groups)
        out = (results.view(len(x), routing.chosen, x.shape[1]) * weights[..., None]).sum(1)
        if shared is not None:
            out += shared * logits[:, -1:].sigmoid()
        return out if add_to is None else add_to.add_(out)


class CudaHeadLinear:
    """A `HeadLinear` on the GPU, which treats each head as an expert."""

    def __init__(self, heads: list[Linear], rotary: int, paired: bool) -> None:
        self._stack, first = stacked(heads)
        self._heads = len(heads)
        self._dtype = first.dtype
        self._rotary = rotary
        self._paired = paired

    def __call__(self, x: torch.Tensor, rotation: torch.Tensor | None = None) -> torch.Tensor:
        x = torch.unflatten(x, 1, (self._heads, -1))
        heads = torch.arange(self._heads, device=x.device)
        groups = apart(heads) if len(x) == 1 else grouped(heads.repeat(len(x)), self._heads)
        out = self._stack(rounded(x.flatten(0, 1), None, self._dtype), groups).view(*x.shape[:2], self._stack.outputs)
        if rotation is not None:
            out = torch.cat([out, rotated(x[..., -self._rotary :], rotation, self._paired)], dim=2)
        return out.flatten(1)
