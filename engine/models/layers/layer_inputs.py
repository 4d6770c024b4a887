"""Embeddings for each layer: a token brings every layer a short row of its own, which gates a third sublayer."""

from collections.abc import Callable
from typing import Any, ClassVar

from engine.kernels.interface import Activation, Norm
from engine.models.layers.kind import Floats, Kind, Loaded, Loader, Matrix, Tensors

LAYER_INPUTS = "layer inputs"  # their key among a step's `SideInputs`
_MEAN = 2**-0.5  # the looked-up and the projected row are added with this weight each


class LayerInput(Kind, frozen=True):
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

    def load(self, loader: Loader) -> Loaded:
        backend, project = loader.backend, loader.matrix("input_gate")

        def gate(x: Any, _: Any, __: Any, side: Any) -> Any:
            gates = project(x)
            backend.gate(gates, self.activation, side[LAYER_INPUTS], self.layer * self.size)
            return gates

        return Loaded(gate, loader.matrix("input_output"))

    def model_tensors(self, hidden: int, vocabulary: int, layers: int) -> Tensors:
        """What makes the rows of all layers at once."""
        return {
            "input_table": Matrix({"input_table": vocabulary}, layers * self.size, use="table"),
            "input_projection": Matrix({"input_projection": layers * self.size}, hidden),
            "input_projection_norm": Floats("input_projection_norm", (self.size,)),
        }

    def load_for_model(self, loader: Loader, hidden: int) -> Callable[[Any, Any], Any]:
        """From tokens and their embeddings to [rows, layers * size]."""
        backend, table, project = loader.backend, loader.table("input_table"), loader.matrix("input_projection")
        stored = loader.norm("input_projection_norm")
        assert stored
        norm = Norm(stored.weight * _MEAN, stored.eps * hidden)  # as if its input were divided by the root of `hidden`

        def make(tokens: Any, embeddings: Any) -> Any:
            rows = table.embed(tokens, self.size**0.5 * _MEAN)
            backend.norm(project(embeddings).view(-1, self.size), norm, add_to=rows.view(-1, self.size))
            return rows

        return make
