"""Embeddings for each layer: a token brings every layer a short row of its own, which gates a third sublayer."""

from collections.abc import Callable
from typing import Any, ClassVar

from engine.kernels.interface import Activation, Norm
from engine.models.layers.kind import Floats, Kind, LoadedKind, Loader, Matrix, Tensors

LAYER_INPUTS = "layer inputs"  # their key among a step's `SideInputs`
_ROW_WEIGHT = 2**-0.5  # the looked-up and the projected row are added with this weight each


class LayerInput(Kind, frozen=True):
    """A layer's third sublayer, whose activations are multiplied by the token's embedding for that layer."""

    label: ClassVar[str] = "embeddings for each layer"
    normed: ClassVar[bool] = False

    size: int
    layer: int
    activation: Activation

    def tensors(self, hidden: int) -> Tensors:
        return {
            "input_gate": Matrix({"input_gate": self.size}, hidden),
            "input_output": Matrix({"input_output": hidden}, self.size),
        }

    def row_floats(self, hidden: int) -> int:
        return self.size

    def load(self, loader: Loader) -> LoadedKind:
        backend = loader.backend
        project = loader.matrix("input_gate")

        def gate(x: Any, norm: Any, batch: Any, side: Any) -> Any:
            gates = project(x)
            backend.gate(gates, self.activation, side[LAYER_INPUTS], self.layer * self.size)
            return gates

        return LoadedKind(inner=gate, output=loader.matrix("input_output"))

    def model_tensors(self, hidden: int, vocabulary: int, layers: int) -> Tensors:
        """The tensors outside the layers, which make the inputs of all layers at once."""
        return {
            "input_table": Matrix({"input_table": vocabulary}, layers * self.size, use="table"),
            "input_projection": Matrix({"input_projection": layers * self.size}, hidden),
            "input_projection_norm": Floats("input_projection_norm", (self.size,)),
        }

    def load_for_model(self, loader: Loader, hidden: int) -> Callable[[Any, Any], Any]:
        """Loads those tensors, as a function from tokens and their embeddings to [rows, layers * size]."""
        backend = loader.backend
        table = loader.table("input_table")
        project = loader.matrix("input_projection")
        stored = loader.norm("input_projection_norm")
        assert stored
        # This eps is as if the norm's input were divided by the root of `hidden`.
        norm = Norm(stored.weight * _ROW_WEIGHT, stored.eps * hidden)

        def make(tokens: Any, embeddings: Any) -> Any:
            rows = table.embed(tokens, self.size**0.5 * _ROW_WEIGHT)
            backend.norm(project(embeddings).view(-1, self.size), norm, add_to=rows.view(-1, self.size))
            return rows

        return make
