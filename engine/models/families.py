"""Reads a model's spec from its transformers config, and decides on its path. Needs no torch."""

from pathlib import Path
from typing import Any

from msgspec.structs import replace

from config.errors import StartupError, first_line
from engine.models.deepseek.shape import with_compression
from engine.models.own_code import runs_own_code
from engine.models.precision import DTYPE_BYTES
from engine.models.refusals import check_config, check_heads, refusal
from engine.models.spec import DEEPSEEK_V4, Generic, Layer, ModelSpec, Rope
from engine.models.tuned import FAMILIES, WITH_PARTIAL_ROPE, WITHOUT_WINDOWS, NotTunedError

_TOWERS = {"vision_config": "images", "audio_config": "audio"}
_ROPE_TYPES = {"default", "linear", "dynamic", "yarn", "longrope", "llama3"}  # that the tuned decoder takes


def read_spec(folder: Path, trust: bool = False) -> ModelSpec:
    """Reads `config.json` in the folder, or raises StartupError with the reason why the model cannot be served.

    `trust` lets the Python that comes with the model run.
    """
    from transformers import AutoConfig

    try:
        own_code = runs_own_code(folder, trust)
        config = AutoConfig.from_pretrained(folder, trust_remote_code=own_code)
        text = config.get_text_config()
        check_config(config, text, own_code)
        spec = _shape(config, text)
        if spec.family == DEEPSEEK_V4:
            spec = with_compression(spec, text, own_code)
        else:
            check_heads(spec.family, spec.heads, spec.kv_heads, spec.head_size)
    except StartupError:
        raise
    except Exception as error:  # each config class checks its fields in its own way
        detail = " ".join(str(error).split("\n\n")[0].split()) or first_line(error)
        raise StartupError(f"Cannot read the model's config in {folder}: {detail}") from error
    try:
        if own_code:
            raise NotTunedError("it runs code of its own")
        return _tuned(spec, text)
    except NotTunedError as reason:
        if any(layer.taps for layer in spec.layers):
            raise refusal(spec.family, f"{reason}, and the generic path lacks convolutions") from reason
        text.tie_word_embeddings = spec.tied_head
        code = str(folder) if own_code else None
        return replace(spec, generic=Generic(str(reason), text.to_json_string(use_diff=False), code))


def rope_parameters(config: Any) -> dict[str | None, dict[str, Any]]:
    """The config's own dictionaries: one for each type of layer, or a single one under None."""
    parameters = getattr(config, "rope_parameters", None) or {}
    if "rope_type" in parameters:
        return {None: parameters}
    return {layer_type: values for layer_type, values in parameters.items() if isinstance(values, dict)}


def _shape(config: Any, text: Any) -> ModelSpec:
    """What both paths need."""
    heads = text.num_attention_heads
    kv_heads = getattr(text, "num_key_value_heads", None) or heads
    head_size = getattr(text, "head_dim", None) or text.hidden_size // heads
    ropes = {values.get("rope_type"): values for values in rope_parameters(text).values()}
    context = text.max_position_embeddings
    if (yarn := ropes.get("yarn")) and yarn.get("factor") and "dynamic" not in ropes:
        # Model cards tell users to add YaRN to the config, and to leave max_position_embeddings as it is.
        context = max(context, int(yarn["original_max_position_embeddings"] * yarn["factor"]))
    dtype = str(config.dtype or text.dtype).removeprefix("torch.")
    inner = getattr(text, "intermediate_size", None)
    return ModelSpec(
        family=text.model_type,
        dtype=dtype if dtype in DTYPE_BYTES else "float32",
        context=context,
        vocab_size=text.vocab_size,
        hidden_size=text.hidden_size,
        intermediate_size=inner if isinstance(inner, int) else 4 * text.hidden_size,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        layers=tuple(_layer(text, layer_type, context) for layer_type in _layer_types(text)),
        tied_head=any(getattr(each, "tie_word_embeddings", False) for each in (config, text)),
        dynamic_rope="dynamic" in ropes,
        long_rope_from=ropes.get("longrope", {}).get("original_max_position_embeddings"),
        towers=tuple(takes for name, takes in _TOWERS.items() if getattr(config, name, None)),
    )


def _layer_types(text: Any) -> list[str]:
    return getattr(text, "layer_types", None) or ["sliding_attention"] * text.num_hidden_layers


def _layer(text: Any, layer_type: str, context: int) -> Layer:
    if layer_type == "conv":
        return Layer(taps=text.conv_L_cache)
    slides = layer_type == "sliding_attention" and text.model_type not in WITHOUT_WINDOWS
    window = getattr(text, "sliding_window", None) if slides else None
    if window is not None and window < 1:
        raise refusal(text.model_type, f"its sliding window is {window} tokens wide")
    return Layer(window=window if window and window < context else None)


def _tuned(spec: ModelSpec, text: Any) -> ModelSpec:
    if spec.family not in FAMILIES:
        raise NotTunedError(f"{spec.family} is not one of the tuned families")
    layers = tuple(
        layer if layer.taps else replace(layer, rope=_rope(spec, text, layer_type))
        for layer, layer_type in zip(spec.layers, _layer_types(text), strict=True)
    )
    return replace(spec, layers=layers, **FAMILIES[spec.family](text))


def _rope(spec: ModelSpec, text: Any, layer_type: str) -> Rope:
    ropes = rope_parameters(text)
    key = None if None in ropes else layer_type
    kind, share = ropes[key]["rope_type"], ropes[key].get("partial_rotary_factor", 1.0)
    if kind not in _ROPE_TYPES:
        raise NotTunedError(f"the tuned decoder lacks RoPE of the type {kind!r}")
    if not 0 < share <= 1:
        raise refusal(spec.family, f"its partial_rotary_factor is {share}, which is not a share of a head")
    if share != 1 and spec.family not in WITH_PARTIAL_ROPE:
        raise NotTunedError(f"the tuned decoder does not take a partial_rotary_factor in {spec.family}")
    return Rope(kind, float(ropes[key]["rope_theta"]), int(spec.head_size * share), key)
