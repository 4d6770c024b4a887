"""A gated MLP that every token passes."""

from typing import ClassVar

from engine.kernels.interface import Activation
from engine.models.layers.kind import Kind, Loaded, Loader, Matrix, Tensors


class DenseMlp(Kind, frozen=True):
    label: ClassVar[str] = "dense MLPs"

    size: int
    activation: Activation = "silu"
    bias: bool = False

    def tensors(self, hidden: int) -> Tensors:
        return {
            "gate_up": Matrix({"gate": self.size, "up": self.size}, hidden, self.bias, self.activation, "mlp_input"),
            "down": Matrix({"down": hidden}, self.size, self.bias, use="mlp_output"),
        }

    def row_floats(self, hidden: int) -> int:
        return 3 * self.size

    def load(self, loader: Loader) -> Loaded:
        gate_up = loader.matrix("gate_up")
        return Loaded(lambda x, norm, *_: gate_up(x, norm), loader.matrix("down"))
