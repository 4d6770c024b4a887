"""Which modules of a model are quantized, and how. A module goes by its name in the checkpoint."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from engine.kernels.quantized_format import Format, FormatTotal, ScaleType
from engine.models.checkpoints.quantization.encoding import Encoding

Options = dict[str, Any]  # a tool's part of the config
Match = Callable[[str], object]  # true for some modules' names
_EMBEDDINGS = {"embed_tokens", "embed_in", "embed", "embeddings", "tok_embeddings", "word_embeddings", "wte"}
_EMBEDDINGS |= {"embed_tokens_per_layer"}
_HEADS = {"lm_head", "embed_out", "head"}
_TEXT_MODEL = re.compile(r"^(model\.)?(language_model\.)?(model\.)?")


class Scheme(NamedTuple):
    rules: Sequence[tuple[Match, Encoding | None]]  # the first that matches holds
    skips: Sequence[Match] = ()  # modules that stay floats, whatever the rules say
    whole_groups: bool = False  # whether a matrix stays floats unless its groups divide it
    channels_last: bool = False  # in convolutions
    wrapped: bool = False  # whether the text model is one part of the checkpoint
    listed: frozenset[str] = frozenset()  # the modules that the config names one by one

    def encoding(self, module: str) -> Encoding | None:
        """Of a module that is known to be quantized."""
        names = self._spellings(module)
        return next((encoding for match, encoding in self.rules if any(map(match, names))), None)

    def expected(self, module: str, inputs: int) -> Encoding | None:
        """As far as the config tells."""
        names, encoding = self._spellings(module), self.encoding(module)
        if encoding is None or any(match(name) for match in self.skips for name in names):
            return None
        return None if self.whole_groups and inputs % (encoding.group or inputs) else encoding

    def lists(self, module: str) -> bool:
        return not self.listed.isdisjoint(self._spellings(module))

    def _spellings(self, module: str) -> list[str]:
        """transformers has moved the text model within its wrappers, and a config may use either place.

        What it calls `model` is `backbone` in Nemotron-H's checkpoints.
        """
        if not self.wrapped:
            return [module, f"backbone.{module.removeprefix('model.')}"] if module.startswith("model.") else [module]
        own = _TEXT_MODEL.sub("", module)
        if is_head(own):
            return [own, f"language_model.{own}"]
        return [f"model.language_model.{own}", f"language_model.model.{own}"]


def everything(module: str) -> bool:
    return True


def is_embeddings(module: str) -> bool:
    return module.rpartition(".")[2] in _EMBEDDINGS


def is_head(module: str) -> bool:
    return module.rpartition(".")[2] in _HEADS


def any_of(patterns: Iterable[str]) -> Match:
    """Each is a regular expression for the start of a name."""
    compiled = [re.compile(pattern) for pattern in patterns]
    return lambda module: any(pattern.match(module) for pattern in compiled)


def unconverted(entries: Iterable[str] | None) -> Match:
    """As transformers reads `modules_to_not_convert`: a module's ending, or a pattern for it or for a parent."""
    endings = tuple(entries or ())
    parents = any_of(rf"(?:{'.' * entry.startswith('*')}{entry})(?:(?<=\.)|\.|$)" for entry in endings)
    return lambda module: module.endswith(endings) or parents(module)


class MatrixSize(NamedTuple):
    module: str  # as a checkpoint names it. One expert stands for all of its layer's, and has all their rows.
    rows: int
    inputs: int
    vocabulary: bool = False


def stored_formats(scheme: Scheme, matrices: Iterable[MatrixSize], dtype: ScaleType) -> tuple[FormatTotal, ...]:
    """`dtype` is the model's own."""
    weights, packed = Counter[tuple[Format, bool]](), Counter[tuple[Format, bool]]()
    for module, rows, inputs, vocabulary in matrices:
        if encoding := scheme.expected(module, inputs):
            form = encoding.format(encoding.scale or dtype, encoding.symmetric)
            weights[form, vocabulary] += rows * inputs
            packed[form, vocabulary] += rows * form.row_bytes(inputs)
    return tuple(FormatTotal(key[0], count, packed[key], key[1]) for key, count in weights.items())
