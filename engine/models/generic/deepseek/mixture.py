"""One layer's experts. A row's result does not depend on the other rows, down to its last bit."""

from typing import Any

import torch

from engine.kernels.interface import Backend, Linear

_EPS = 1e-20  # is added to the sum of the chosen scores before dividing by it


class Mixture:
    """One layer's router and experts. In the first layers, a table gives each token its experts."""

    def __init__(self, module: Any, backend: Backend) -> None:
        """Takes the weights from `module`, which is packed."""
        router, shared = module.gate, module.shared_experts
        self._backend = backend
        self._router = backend.linear(router.weight)
        del router.weight  # the plan counts it once
        self._score = router.score_fn
        self._chosen = router.top_k
        self._scale = router.routed_scaling_factor
        self._by_token: bool = module.is_hash
        self._choice: torch.Tensor = router.tid2eid if self._by_token else router.e_score_correction_bias
        self._shared: list[Linear] = [each.packed for each in (shared.gate_proj, shared.up_proj, shared.down_proj)]
        self._limit = shared.limit
        self._experts = module.experts
        self._experts._apply_gate = lambda both: self._gated(*both.chunk(2, dim=1))

    def __call__(self, x: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        # Row by row, since torch rounds the values after a tensor's last whole vector in another way.
        scores = torch.stack([self._score(row) for row in self._router(x)])
        if self._by_token:
            chosen = self._choice[tokens]
        else:
            chosen = torch.argsort(scores + self._choice, dim=1, descending=True, stable=True)[:, : self._chosen]
        weights = scores.gather(1, chosen)
        weights = weights / (weights.cumsum(1)[:, -1:] + _EPS) * self._scale
        gate, up, down = self._shared
        return down(self._gated(gate(x), up(x)), add_to=self._experts(x, chosen, weights))

    def _gated(self, gates: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        """Returns SiLU of the gates times `x`, both clamped to the model's limit."""
        gates = gates.clamp(max=self._limit).contiguous()
        self._backend.gate(gates, "silu", x.clamp(-self._limit, self._limit).contiguous(), 0)
        return gates
