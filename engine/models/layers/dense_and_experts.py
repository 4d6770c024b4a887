"""A dense MLP and a mixture of experts side by side, each between norms of its own, as in Gemma 4."""

from typing import Any, ClassVar

from engine.kernels.interface import Norm
from engine.models.layers.dense import DenseMlp
from engine.models.layers.experts import Experts
from engine.models.layers.kind import Floats, Kind, Loaded, Loader, Tensors

_NORMS = "dense_post_norm", "experts_norm", "experts_post_norm"


class DenseAndExperts(Kind, frozen=True):
    label: ClassVar[str] = "experts beside a dense MLP"

    dense: DenseMlp
    experts: Experts

    def fault(self) -> str | None:
        return self.experts.fault()

    def tensors(self, hidden: int) -> Tensors:
        own = {role: Floats(role, (hidden,)) for role in _NORMS}
        own["router_scale"] = Floats("router_scale", (hidden,), "")
        own["expert_scales"] = Floats("expert_scales", (self.experts.routing.experts,), "")
        return self.dense.tensors(hidden) | self.experts.tensors(hidden) | own

    def row_floats(self, hidden: int) -> int:
        return self.dense.row_floats(hidden) + self.experts.row_floats(hidden) + 3 * hidden

    def load(self, loader: Loader) -> Loaded:
        backend, dense, router = loader.backend, self.dense.load(loader), loader.float_matrix("router")
        routed, scale = self.experts.routed(loader), loader.floats("router_scale")
        after_dense, before_experts, after_experts = map(loader.norm, _NORMS)
        assert scale is not None and after_dense and before_experts and after_experts
        router_norm = Norm(scale * len(scale) ** -0.5, before_experts.eps)

        def both(x: Any, *others: Any) -> Any:
            result = backend.norm(dense.output(dense.inner(x, *others)), after_dense)
            mixed = routed(backend.norm(x, before_experts), router(x, router_norm))
            return backend.norm(mixed, after_experts, add_to=result)

        return Loaded(both, lambda x, *, add_to=None: x if add_to is None else add_to.add_(x))
