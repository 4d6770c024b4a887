"""Reads a model's spec from its transformers config. Needs no torch."""

from pathlib import Path

from config.errors import StartupError
from engine.models.spec import DTYPE_BYTES, Layer, ModelSpec, Rope


def read_spec(folder: Path) -> ModelSpec:
    """Reads `config.json` in the folder, or raises StartupError with the reason why the model cannot be served."""
    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise StartupError(f"Cannot read the model's config in {folder}: {error}".splitlines()[0]) from error
    if config.model_type != "llama":
        raise StartupError(f"Models of type {config.model_type!r} are not supported.")
    dtype = str(config.dtype).removeprefix("torch.")
    rope = Rope(config.rope_parameters["rope_type"], float(config.rope_parameters["rope_theta"]), config.head_dim)
    return ModelSpec(
        family=config.model_type,
        dtype=dtype if dtype in DTYPE_BYTES else "float32",
        context=config.max_position_embeddings,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=config.head_dim,
        layers=(Layer(rope),) * config.num_hidden_layers,
        norm_eps=config.rms_norm_eps,
        activation=config.hidden_act,
        tied_head=config.tie_word_embeddings,
    )
