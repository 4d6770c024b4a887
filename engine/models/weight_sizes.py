"""The bytes of a model's weights part by part, so that the parts can lie on different devices. Needs no torch."""

import math
from dataclasses import dataclass

from engine.models.layers.dense_and_experts import DenseAndExperts
from engine.models.layers.experts import Experts
from engine.models.layers.kind import Floats, Matrix
from engine.models.parameter_count import is_routed, weight_bytes
from engine.models.precision import Precision
from engine.models.spec import Layer, ModelSpec, StoredParts, StoredSize


@dataclass(frozen=True, kw_only=True)
class WeightSizes:
    """The bytes of each part of a model in memory. On the generic path, which has one stage, all are `outside`."""

    layers: tuple[int, ...]  # without their routed experts
    experts: tuple[int, ...]  # the routed ones of each layer
    embeddings: int
    output: int  # as a matrix of its own, even where it is tied
    outside: int  # all else, which the first stage has
    is_tied: bool
    last_embeds: bool  # an MTP head looks tokens up too

    def ends_bytes(self, first: bool, last: bool) -> int:
        """What a stage has besides its layers, if it is the first, the last or both."""
        has_embeddings = first or (last and (self.is_tied or self.last_embeds))
        size = self.embeddings if has_embeddings else 0
        if first:
            size += self.outside
        if last and not self.is_tied:
            size += self.output
        return size


def weight_sizes(spec: ModelSpec, precision: Precision, keeps_quantized: bool) -> WeightSizes:
    """Divides the model's `weight_bytes` among its parts."""
    stored = spec.stored_parts if keeps_quantized else StoredParts()
    layers = [0] * len(spec.layers)
    experts = [0] * len(spec.layers)
    embeddings = output = 0
    if spec.generic is None:
        embeddings = _vocabulary_bytes(spec, precision, stored.embeddings)
        output = embeddings if spec.tied_head else _vocabulary_bytes(spec, precision, stored.output)
        for index, layer in enumerate(spec.layers):
            tensors = layer.tensors(spec.hidden_size).values()
            matrices = [each for each in tensors if isinstance(each, Matrix)]
            routed = [each for each in matrices if is_routed(each)]
            others = [each for each in matrices if not is_routed(each)]
            floats = sum(math.prod(each.shape) for each in tensors if isinstance(each, Floats))
            layers[index] = 4 * floats + _matrix_bytes(spec, precision, index, others, stored.layers.get(index))
            experts[index] = _matrix_bytes(spec, precision, index, routed, stored.experts.get(index))
    counted = sum(layers) + sum(experts) + embeddings + (0 if spec.tied_head else output)
    return WeightSizes(
        layers=tuple(layers),
        experts=tuple(experts),
        embeddings=embeddings,
        output=output,
        outside=weight_bytes(spec, precision, keeps_quantized) - counted,
        is_tied=spec.tied_head,
        last_embeds=spec.drafts_itself,
    )


def experts_of(layer: Layer) -> Experts | None:
    """The layer's mixture of experts, if it has one."""
    if isinstance(layer.mlp, DenseAndExperts):
        return layer.mlp.experts
    return layer.mlp if isinstance(layer.mlp, Experts) else None


def _vocabulary_bytes(spec: ModelSpec, precision: Precision, stored: StoredSize) -> int:
    weights = spec.vocab_size * spec.hidden_size
    return stored.packed_bytes or precision.matrix_bytes(weights, precision.vocabulary_bits, spec.hidden_size)


def _matrix_bytes(
    spec: ModelSpec, precision: Precision, layer: int, matrices: list[Matrix], stored: StoredSize | None
) -> int:
    """The bytes of these matrices of one layer, with their biases. `stored` is the part that arrives quantized."""
    weights = size = biases = 0
    for matrix in matrices:
        rows = sum(matrix.rows.values()) * (matrix.experts or 1)
        bits = precision.layer_bits(matrix.use, layer, len(spec.layers))
        weights += rows * matrix.columns
        size += precision.matrix_bytes(rows * matrix.columns, bits, spec.hidden_size)
        biases += rows if matrix.bias else 0
    if stored:
        size = size * (weights - stored.weights) // weights + stored.packed_bytes
    return size + 4 * biases
