"""An MLP that every token passes."""

from typing import ClassVar

from engine.kernels.interface import UNGATED, Activation
from engine.models.layers.kind import Kind, Loaded, Loader, Matrix, Tensors


class DenseMlp(Kind, frozen=True):
    label: ClassVar[str] = "dense MLPs"

    size: int
    activation: Activation = "silu"
    bias: bool = False

    @property
    def labels(self) -> list[str]:
        own = "clamped MLPs" if self.activation == "clamped_silu" else self.label
        return ["ungated MLPs" if self.activation in UNGATED else own]

    def tensors(self, hidden: int, prefix: str = "", experts: int = 0) -> Tensors:
        """An expert has the same, with `prefix` before each key and role."""
        roles = ["up"] if self.activation in UNGATED else ["gate", "up"]
        rows, down = {prefix + role: self.size for role in roles}, f"{prefix}down"
        return {
            f"{prefix}up": Matrix(rows, hidden, self.bias, self.activation, "mlp_input", self.size, experts),
            down: Matrix({down: hidden}, self.size, self.bias, use="mlp_output", experts=experts),
        }

    def row_floats(self, hidden: int) -> int:
        return 3 * self.size

    def load(self, loader: Loader) -> Loaded:
        up = loader.matrix("up")
        return Loaded(lambda x, norm, *_: up(x, norm), loader.matrix("down"))
