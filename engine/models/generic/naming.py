"""Relates a checkpoint's names to those of transformers' parameters, which it renames and stacks as it loads."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from engine.models.checkpoints.quantization.scheme import MatrixSize
from engine.models.generic.packing import matrices

_MLX_EXPERTS = re.compile(r"\.switch_mlp\.(gate|up|down)_proj\.weight$")
_MLX_PARTS = {"gate": ("gate_up_proj", 0, 2), "up": ("gate_up_proj", 1, 2), "down": ("down_proj", 0, 1)}
_EXPERT_MATRIX = re.compile(r"\*\\?\.(\w+)\\?\.weight")  # in a converter's pattern
_STACKING = (["MergeModulelist"], ["MergeModulelist", "Concatenate"])


class Destination(NamedTuple):
    """Where a checkpoint's tensor goes."""

    parameter: str
    part: int = 0  # which of the equal parts that make up the parameter's rows
    parts: int = 1
    one_expert: bool = False  # the tensor is one expert's, and the parameter is all of theirs
    rearranged: bool = False  # in some other way than by stacking experts


class Naming:
    """Maps between the tensors of a checkpoint and the parameters of a transformers model."""

    def __init__(self, model: Any, renames: dict[str, str] | None = None) -> None:
        transforms = get_model_conversion_mapping(model, renames)
        self._model = model
        self._parameters = model.state_dict()
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]

    def destination(self, name: str) -> Destination | None:
        """Returns where a tensor of the checkpoint goes, or None if the model has no use for it."""
        part = 0
        parts = 1
        if stacked := _MLX_EXPERTS.search(name):
            ending, part, parts = _MLX_PARTS[stacked[1]]
            name = f"{name[: stacked.start()]}.experts.{ending}"
        prefix = self._model.base_model_prefix
        parameter, pattern = rename_source_key(name, self._renamings, self._converters, prefix, self._parameters)
        if parameter not in self._parameters:
            return Destination(name, part, parts) if name in self._parameters else None
        if pattern is None:
            return Destination(parameter, part, parts)
        converter = next(each for each in self._converters if pattern in each.source_patterns)
        sources = converter.source_patterns
        stacks = _stacks(converter)
        return Destination(parameter, sources.index(pattern), len(sources), one_expert=stacks, rearranged=not stacks)

    def sizes(self) -> Iterator[MatrixSize]:
        """Yields the packed matrices by the checkpoint's names. A head that is tied to the embeddings is left out."""
        embeddings = self._model.get_input_embeddings()
        head = self._model.get_output_embeddings()
        backwards = [
            each.reverse_transform()
            for each in reversed(get_model_conversion_mapping(self._model, add_legacy=False))
            if isinstance(each, WeightRenaming)
        ]
        for matrix in matrices(self._model):
            weight = matrix.parameter
            if matrix.module is head and weight is embeddings.weight:
                continue
            inputs = weight.shape[-2 if matrix.transposed else -1]
            names = [f"{matrix.path}.0.{own}.weight" for own in self._expert_matrices(matrix.name)]
            for name in names or [matrix.name]:
                for renaming in backwards:
                    name = renaming.rename_source_key(name)[0]
                rows = weight.numel() // inputs // (len(names) or 1)
                yield MatrixSize(name.removesuffix(".weight"), rows, inputs, matrix.module in (embeddings, head))

    def _expert_matrices(self, parameter: str) -> list[str]:
        """Returns the names of each expert's parts of a parameter, where a checkpoint holds experts apart."""
        for converter in filter(_stacks, self._converters):
            if parameter.endswith(converter.target_patterns[0]):
                return [found[1] for found in map(_EXPERT_MATRIX.search, converter.source_patterns) if found]
        return []


def _stacks(converter: WeightConverter) -> bool:
    """Whether a converter only stacks experts, and perhaps joins their matrices."""
    return [type(operation).__name__ for operation in converter.operations] in _STACKING
