"""Attention over every earlier token or over a sliding window, with grouped heads."""

from typing import Any, ClassVar

from cache.layout import AttentionKind, LayerKind
from engine.kernels.interface import AttentionLayer
from engine.models.layers.kind import Floats, Kind, Loaded, Loader, Matrix, Rope, Tensors
from engine.models.precision import Precision


class Attention(Kind, frozen=True):
    label: ClassVar[str] = "attention"

    heads: int
    kv_heads: int
    head_size: int
    window: int | None = None
    rope: Rope | None = None  # None without positions, and on the generic path, where the model's own code rotates
    scale: float | None = None  # None is the usual head_size ** -0.5
    input_bias: bool = False
    output_bias: bool = False
    head_norms: bool = False  # of queries and keys
    gated: bool = False  # the sigmoid of a further projection multiplies the result
    first: int = 0  # the oldest position that it sees

    @property
    def labels(self) -> list[str]:
        return [self.label] + ["gated attention"] * self.gated

    def cache(self, hidden: int, precision: Precision, rollback: int) -> list[LayerKind]:
        return [AttentionKind(2 * self.kv_heads * precision.head_bytes(self.head_size), self.window)]

    def tensors(self, hidden: int) -> Tensors:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        rows = dict.fromkeys(["query"] + ["attention_gate"] * self.gated, queries) | {"key": keys, "value": keys}
        norms: Tensors = {
            role: Floats(role, (self.head_size,)) for role in ("query_norm", "key_norm") * self.head_norms
        }
        return norms | {
            "qkv": Matrix(rows, hidden, self.input_bias, use="attention_input", heads=self.heads),
            "attention_output": Matrix({"attention_output": hidden}, queries, self.output_bias),
        }

    def row_floats(self, hidden: int) -> int:
        return ((2 + self.gated) * self.heads + 2 * self.kv_heads) * self.head_size

    def load(self, loader: Loader) -> Loaded:
        backend, project, (_, place) = loader.backend, loader.matrix("qkv"), next(loader.places)
        shape = self.heads, self.kv_heads, self.head_size, self.scale or self.head_size**-0.5
        norms = loader.norm("query_norm"), loader.norm("key_norm")
        layer = AttentionLayer(*shape, loader.cache_dtype, place, self.window, None, *norms, self.gated, self.first)

        def store(x: Any, norm: Any, batch: Any, rotations: Any) -> Any:
            qkv = project(x, norm)
            backend.rope_and_store(qkv, rotations.get(self.rope), layer, batch)
            return qkv

        def attend(x: Any, norm: Any, batch: Any, rotations: Any) -> Any:
            return backend.attention(store(x, norm, batch, rotations), layer, batch)

        return Loaded(attend, loader.matrix("attention_output"), store)
