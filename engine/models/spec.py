"""A model described in plain values: enough to plan its memory and, for a tuned family, to run it."""

import msgspec

from cache.layout import AttentionKind, CompressedKind, LayerKind, RollingKind
from config.errors import StartupError
from config.settings import Settings
from engine.models.parameter_count import count_parameters
from engine.models.precision import DType, Precision

DEEPSEEK_V4 = "deepseek_v4"  # the family whose attention is in engine/models/deepseek


class Rope(msgspec.Struct, frozen=True):
    type: str  # transformers' rope_type
    theta: float
    dims: int  # the leading dimensions of each head that rotate
    layer_type: str | None = None  # its key in the config, where layers of each type have their own


class Compression(msgspec.Struct, frozen=True):
    """Beside its window, a layer attends to one pooled row for each `rate` tokens."""

    rate: int
    groups: int  # that a row pools: its own, or the one before it too
    sizes: tuple[int, ...]  # of a row's key for attention, and of any for an indexer that chooses among rows
    index_heads: int = 0

    @property
    def raw_size(self) -> int:
        """A token's values and gates, for each row that it goes into."""
        return 2 * self.groups * sum(self.sizes)


class Layer(msgspec.Struct, frozen=True):
    rope: Rope | None = None  # None where the tuned decoder rotates nothing
    window: int | None = None
    taps: int | None = None  # of a short convolution that stands in attention's place
    compression: Compression | None = None


class Names(msgspec.Struct, frozen=True, kw_only=True):
    """What a family's checkpoints call the parts of a layer. None is a part that it lacks. The defaults are Llama's."""

    mixer_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # or one, if fused
    head_norms: tuple[str, str] | None = None  # of queries and keys
    attention_out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    gate_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    post_norms: tuple[str, str] | None = None  # of the mixer's and the MLP's results
    final_norm: str = "norm"


class Generic(msgspec.Struct, frozen=True):
    """Marks a model that runs as transformers' code, or as its own."""

    reason: str
    config: str  # the text model's, as JSON
    code: str | None = None  # the folder with the model's own Python, where that is needed and trusted


class ModelSpec(msgspec.Struct, frozen=True, kw_only=True):
    family: str  # transformers' model_type, of the text model
    dtype: DType  # of the checkpoint
    context: int
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_size: int
    layers: tuple[Layer, ...]
    tied_head: bool
    dynamic_rope: bool = False
    long_rope_from: int | None = None  # the longest context that long RoPE's short factors serve
    keys_are_values: bool = False
    streams: int = 1  # of the residual
    generic: Generic | None = None
    towers: tuple[str, ...] = ()  # what else the checkpoint takes in, such as images, which is not served

    # The rest drives the tuned decoder.
    names: Names = Names()
    norm_eps: float = 0.0
    norm_offset: float = 0.0  # added to the stored weights of every norm
    activation: str = "silu"
    attention_scale: float | None = None  # None is the usual head_size ** -0.5
    embedding_scale: float = 1.0
    qkv_bias: bool = False
    attention_out_bias: bool = False
    mlp_bias: bool = False
    conv_bias: bool = False

    def resolve_precision(self, settings: Settings) -> Precision:
        dtype = self.dtype if settings.dtype == "auto" else settings.dtype
        return Precision(dtype, settings.quantization, settings.kv_cache_dtype == "int8")

    def resolve_context(self, setting: int | None) -> int:
        if setting is not None and setting > self.context:
            why = " Beyond that, its dynamic RoPE would change keys that are already cached." * self.dynamic_rope
            raise StartupError(
                f"max-model-len is {setting}, but the model's context is only {self.context} tokens.{why}"
            )
        return setting or self.context

    def layer_kinds(self, precision: Precision, rollback: int = 0) -> list[LayerKind]:
        """What the layers keep in the cache, in order, where up to `rollback` tokens may be taken back.

        A compressed layer keeps three things: its window, its raw tail and its finished rows.
        """
        token_bytes = (1 if self.keys_are_values else 2) * self.kv_heads * precision.head_bytes(self.head_size)
        kinds: list[LayerKind] = []
        for layer in self.layers:
            if layer.taps:
                kinds.append(RollingKind(4 * self.hidden_size, layer.taps - 1, rollback))
            else:
                kinds.append(AttentionKind(token_bytes, layer.window))
            if pooled := layer.compression:
                kinds.append(RollingKind(4 * pooled.raw_size, pooled.groups * pooled.rate - 1, rollback))
                kinds.append(CompressedKind(sum(map(precision.head_bytes, pooled.sizes)), pooled.rate))
        return kinds

    def weight_bytes(self, precision: Precision) -> int:
        """Packed matrices are held at this precision, and all other parameters in float32."""
        generic = self.generic
        packed, others = count_parameters(generic.config, generic.code) if generic else self._tuned_parameters()
        vocabulary = (1 if self.tied_head else 2) * self.vocab_size * self.hidden_size
        matrices = [(vocabulary, precision.vocabulary_bits)]
        for layer in range(0 if self.generic else len(self.layers)):
            mlp = self.hidden_size * self.intermediate_size
            matrices += zip((2 * mlp, mlp), precision.mlp_bits(layer, len(self.layers)), strict=True)
        matrices.append((packed - sum(count for count, _ in matrices), precision.bits))
        return sum(precision.matrix_bytes(count, bits, self.hidden_size) for count, bits in matrices) + others * 4

    def _tuned_parameters(self) -> tuple[int, int]:
        hidden, inner, queries = self.hidden_size, self.intermediate_size, self.heads * self.head_size
        qkv = queries + 2 * self.kv_heads * self.head_size
        packed, others = (1 if self.tied_head else 2) * self.vocab_size * hidden, hidden
        for layer in self.layers:
            packed += hidden * (3 * inner + (4 * hidden if layer.taps else qkv + queries))
            others += (4 if self.names.post_norms else 2) * hidden + self.mlp_bias * (2 * inner + hidden)
            if layer.taps:
                others += (layer.taps + 5 * self.conv_bias) * hidden
            else:
                others += self.qkv_bias * qkv + self.attention_out_bias * hidden
                others += 2 * self.head_size if self.names.head_norms else 0
        return packed, others
