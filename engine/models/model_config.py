"""A transformers config as a family's file sees it, with the parts that most families read alike. Needs no torch."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from engine.kernels.interface import Activation
from engine.models.gguf_config import GgufConfig, yarn_magnitude
from engine.models.layers.attention import Attention
from engine.models.layers.dense import DenseMlp
from engine.models.layers.kind import Rope, RopeScaling
from engine.models.precision import DType
from engine.models.refusals import HEAD_SHAPE, check_heads, refusal
from engine.models.spec import Generic, Layer, ModelSpec

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
_ROPE_TYPES = {
    "default",
    "linear",
    "dynamic",
    "yarn",
    "longrope",
    "llama3",
    "proportional",
}  # that the tuned decoder takes
_TOWERS = {"vision_config": "images", "audio_config": "audio"}


class NotTunedError(Exception):
    """Says why a model takes the generic path."""


class Family(NamedTuple):
    """What each file in families/ calls FAMILY."""

    model_types: tuple[str, ...]
    describe: Callable[["ModelConfig"], ModelSpec]  # may raise NotTunedError
    windows: bool = True  # False where its code ignores a sliding_window in the config
    layer_types: dict[str, str] = {}  # noqa: RUF012 - those that the generic path lacks, each with a name for users
    generic_lacks: str = ""  # what else that path lacks, which all of the family have
    gguf: Mapping[str, Callable[[GgufConfig], ModelSpec]] = {}  # for each of its architectures in GGUF
    names: Mapping[str, str] = {}  # as in the spec that `describe` gives, by which an adapter is fitted to a GGUF
    interleaved: tuple[str, ...] = ()
    relatives: tuple[Mapping[str, str], ...] = ()  # the `names` of other families whose GGUFs are read as this one


def rope_parameters(config: Any) -> dict[str | None, dict[str, Any]]:
    """The config's own dictionaries: one for each type of layer, or a single one under None."""
    parameters = getattr(config, "rope_parameters", None) or {}
    if "rope_type" in parameters:
        return {None: parameters}
    return {layer_type: values for layer_type, values in parameters.items() if isinstance(values, dict)}


def apply_attn_factor(config: Any) -> None:
    """Puts YaRN's `attn_factor` into the `attention_factor` that transformers reads.

    The first is a factor on the usual magnitude, as in YaRN's own code and in vLLM. The second replaces that magnitude.
    """
    for values in rope_parameters(config).values():
        if values.get("rope_type") != "yarn" or not values.get("attn_factor") or values.get("attention_factor"):
            continue
        stretch = values.get("factor") or config.max_position_embeddings / values["original_max_position_embeddings"]
        usual = yarn_magnitude(stretch)
        if values.get("mscale") and values.get("mscale_all_dim"):
            usual = yarn_magnitude(stretch, values["mscale"]) / yarn_magnitude(stretch, values["mscale_all_dim"])
        values["attention_factor"] = usual * values["attn_factor"]


def config_of(config: Any, layer_type: str | None) -> Any:
    """As the layers of this type see it."""
    return config.per_layer_config[layer_type] if layer_type and config.per_layer_attributes else config


class ModelConfig:
    def __init__(self, config: Any, windows: bool, code: str | None, dtype: DType) -> None:
        """`code` is the folder with the model's own Python, if that is to run. `dtype` is the checkpoint's."""
        self.text = text = config.get_text_config()
        self._dtype = dtype
        apply_attn_factor(text)
        self.layer_types = getattr(text, "layer_types", None) or ["sliding_attention"] * text.num_hidden_layers
        self._config, self._windows, self._code = config, windows, code
        self._ropes = {values.get("rope_type"): values for values in rope_parameters(text).values()}
        self.context: int = text.max_position_embeddings
        if (yarn := self._ropes.get("yarn")) and yarn.get("factor") and "dynamic" not in self._ropes:
            # Model cards tell users to add YaRN to the config, and to leave max_position_embeddings as it is.
            self.context = max(self.context, int(yarn["original_max_position_embeddings"] * yarn["factor"]))

    def attention(self, layer_type: str, partial_rope: bool = False, **fields: Any) -> Attention:
        """With the config's heads, window and RoPE. `fields` are the others of `Attention`."""
        return self.unrotated(layer_type, rope=self.rope(layer_type, partial_rope), **fields)

    def unrotated(self, layer_type: str, **fields: Any) -> Attention:
        """The same without RoPE."""
        shape = self._heads(layer_type)
        check_heads(self.text.model_type, *shape)
        return Attention(*shape, self.window(layer_type), **fields)

    def dense(self, activation: str, bias: bool = False, size: int | None = None) -> DenseMlp:
        if activation not in _ACTIVATIONS:
            raise NotTunedError(f"the tuned decoder lacks the activation {activation!r}")
        return DenseMlp(self.text.intermediate_size if size is None else size, _ACTIVATIONS[activation], bias)

    def require(self, field: str, *values: object) -> None:
        if (value := getattr(self.text, field)) not in values:
            raise NotTunedError(f"its {field} is {value!r}, where the tuned decoder has only {values[0]!r}")

    def window(self, layer_type: str) -> int | None:
        slides = layer_type == "sliding_attention" and self._windows
        window = getattr(self.text, "sliding_window", None) if slides else None
        if window is not None and window < 1:
            raise refusal(self.text.model_type, f"its sliding window is {window} tokens wide")
        return window if window and window < self.context else None

    def spec(self, layers: Iterable[Layer], **fields: Any) -> ModelSpec:
        """`fields` are those of `ModelSpec` in which the family is its own."""
        config, text = self._config, self.text
        return ModelSpec(
            family=text.model_type,
            dtype=self._dtype,
            context=self.context,
            vocab_size=text.vocab_size,
            hidden_size=text.hidden_size,
            layers=tuple(layers),
            tied_head=self._tied_head,
            dynamic_rope="dynamic" in self._ropes,
            long_rope_from=self._ropes.get("longrope", {}).get("original_max_position_embeddings"),
            towers=tuple(takes for name, takes in _TOWERS.items() if getattr(config, name, None)),
            **fields,
        )

    def generic_spec(self, reason: str, mixers: Iterable[Any] | None = None, **fields: Any) -> ModelSpec:
        inner = getattr(self.text, "intermediate_size", None)
        mlp = DenseMlp(inner if isinstance(inner, int) else 4 * self.text.hidden_size)
        layers = [Layer(mixer, mlp) for mixer in mixers or map(self.unrotated, self.layer_types)]
        self.text.tie_word_embeddings = self._tied_head
        return self.spec(
            layers, generic=Generic(reason, self.text.to_json_string(use_diff=False), self._code), **fields
        )

    @property
    def _tied_head(self) -> bool:
        return any(getattr(each, "tie_word_embeddings", False) for each in (self._config, self.text))

    def _heads(self, layer_type: str) -> tuple[int, int, int]:
        """Of queries, of keys and values, and their size."""
        varies = (self.text.per_layer_attributes or set()) & HEAD_SHAPE
        own = config_of(self.text, layer_type if varies else None)
        heads = own.num_attention_heads
        size = getattr(own, "head_dim", None) or own.hidden_size // heads
        return heads, getattr(own, "num_key_value_heads", None) or heads, size

    def rope(self, layer_type: str, partial: bool = False) -> Rope:
        ropes, family = rope_parameters(self.text), self.text.model_type
        key = None if None in ropes else layer_type
        kind, share = ropes[key]["rope_type"], ropes[key].get("partial_rotary_factor", 1.0)
        if kind not in _ROPE_TYPES:
            raise NotTunedError(f"the tuned decoder lacks RoPE of the type {kind!r}")
        if not 0 < share <= 1:
            raise refusal(family, f"its partial_rotary_factor is {share}, which is not a share of a head")
        theta, size = float(ropes[key]["rope_theta"]), self._heads(layer_type)[2]
        if kind == "proportional":  # the frequencies of a whole head, of which only the first are used
            scaling = RopeScaling(float(ropes[key].get("factor", 1.0)), turning=int(share * size // 2))
            return Rope("default", theta, size, key, scaling)
        if share != 1 and not partial:
            raise NotTunedError(f"the tuned decoder does not take a partial_rotary_factor in {family}")
        return Rope(kind, theta, int(size * share), key)
