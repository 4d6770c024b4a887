"""A mixture of experts: each token passes the few MLPs that a router chooses for it, and perhaps a shared one."""

from typing import Any, ClassVar

from engine.kernels.interface import RoutedExperts, Routing
from engine.models.layers.dense import DenseMlp
from engine.models.layers.kind import Floats, Kind, Loaded, Loader, Matrix, Tensors


class Experts(Kind, frozen=True):
    label: ClassVar[str] = "experts"

    expert: DenseMlp
    routing: Routing
    choice_bias: bool = False  # is added to the scores for the choice, and not for the weights
    shared: DenseMlp | None = None
    shared_gate: bool = False  # a sigmoid of its own weighs the shared one
    latent: int | None = None  # the routed ones work on rows that are projected to this size, and back
    router_bias: bool = False

    @property
    def labels(self) -> list[str]:
        return [self.label, *self.expert.labels]

    def fault(self) -> str | None:
        routing = self.routing
        count, chosen, groups, kept = routing.experts, routing.chosen, routing.groups, routing.kept_groups
        if not 1 <= chosen <= count:
            return f"it chooses {chosen} of its {count} experts for each token"
        if groups < 1 or count % groups:
            return f"its {count} experts do not divide into {groups} groups"
        if not 1 <= kept <= groups or chosen > count // groups * kept:
            return f"it chooses {chosen} experts from {kept} of its {groups} groups of {count // groups}"
        if kept < groups and count < 2 * groups:
            return "its groups have one expert each, and a group is ranked by its best two"
        sizes = self.expert.size, self.shared.size if self.shared else 1, self.latent or 1
        return "its experts have no size" if min(sizes) < 1 else None

    def tensors(self, hidden: int) -> Tensors:
        """The router stays in float32, since a rounding there can change which experts run."""
        count, bias = self.routing.experts, self.shared is not None and self.shared.bias
        tensors = self.expert.tensors(self.latent or hidden, "expert_", count)
        tensors["router"] = Floats("router", (count, hidden))
        if self.router_bias:
            tensors["router_bias"] = Floats("router", (count,), "bias")
        if self.choice_bias:
            tensors["choice_bias"] = Floats("choice_bias", (count,), "")
        if self.shared:
            tensors |= self.shared.tensors(hidden, "shared_")
        if self.shared_gate:
            tensors["shared_router"] = Floats("shared_router", (1, hidden))
        if self.latent:
            tensors["to_latent"] = Matrix({"to_latent": self.latent}, hidden, bias)
            tensors["from_latent"] = Matrix({"from_latent": hidden}, self.latent, bias)
        return tensors

    def row_floats(self, hidden: int) -> int:
        shared = self.shared.row_floats(hidden) + hidden if self.shared else 0
        return hidden + shared + self.routing.chosen * (self.expert.size + 2 * (self.latent or hidden))

    def routed(self, loader: Loader) -> RoutedExperts:
        pairs = list(zip(loader.stack("expert_up"), loader.stack("expert_down"), strict=True))
        return loader.backend.experts(pairs, self.routing, loader.floats("choice_bias"), loader.floats("expert_scales"))

    def load(self, loader: Loader) -> Loaded:
        backend, routed = loader.backend, self.routed(loader)
        router = loader.float_matrix("router", "shared_router", bias="router_bias")
        shared = [loader.matrix(key) for key in ("shared_up", "shared_down") if self.shared]
        latent = [loader.matrix(key) for key in ("to_latent", "from_latent") if self.latent]

        def mix(x: Any, *, add_to: Any = None) -> Any:
            logits = router(x)
            if self.shared_gate:
                return routed(x, logits, shared[1](shared[0](x)), add_to)
            if shared:
                add_to = shared[1](shared[0](x), add_to=add_to)
            if latent:
                return latent[1](routed(latent[0](x), logits), add_to=add_to)
            return routed(x, logits, add_to=add_to)

        def normed(x: Any, norm: Any, *_: Any) -> Any:
            return backend.norm(x, norm)

        return Loaded(normed, mix)


def expert_names(
    module: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj", prefix: str = "expert_"
) -> dict[str, str]:
    """For the three roles of a gated MLP that lies in this module."""
    return {f"{prefix}gate": f"{module}.{gate}", f"{prefix}up": f"{module}.{up}", f"{prefix}down": f"{module}.{down}"}


def stack_names(module: str) -> tuple[dict[str, str], ...]:
    """As transformers and as MLX stack the gated experts of this module."""
    return expert_names(f"{module}.experts", "gate_up_proj", "gate_up_proj"), expert_names(f"{module}.switch_mlp")
