"""RoPE's frequencies, fixed at start, so that a cached key never depends on later tokens or on other rows."""

from pathlib import Path
from typing import Any

import structlog
import torch

from config.errors import StartupError, first_line
from engine.models.checkpoints.reader import Checkpoint
from engine.models.layers.kind import Rope, RopeScaling
from engine.models.model_config import apply_attn_factor, config_of, rope_parameters
from engine.models.own_code import read_config
from engine.models.refusals import refusal
from engine.models.spec import ModelSpec


def frequencies(rope: Rope, folder: Path, checkpoint: Checkpoint, context: int) -> tuple[torch.Tensor, float]:
    """Radians per position for each pair of dimensions, and the factor on cosines and sines."""
    if rope.type in ("default", "dynamic"):  # the same within the context; spares the import of transformers
        plain = 1.0 / rope.theta ** (torch.arange(0, rope.dims, 2, dtype=torch.float32) / rope.dims)
        return (
            (_scaled(plain, rope.scaling, checkpoint, context), rope.scaling.magnitude)
            if rope.scaling
            else (plain, 1.0)
        )
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    config = config_of(read_config(folder).get_text_config(), rope.layer_type)
    pin_long_rope(config, context)
    apply_attn_factor(config)
    try:
        values, scale = ROPE_INIT_FUNCTIONS[rope.type](config, layer_type=rope.layer_type)
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise refusal(config.model_type, f"its {rope.type} RoPE parameters are faulty ({first_line(error)})") from error
    return values.float().contiguous(), float(scale)


def _scaled(values: torch.Tensor, scaling: RopeScaling, checkpoint: Checkpoint, context: int) -> torch.Tensor:
    if scaling.divisors:
        name = scaling.divisors[scaling.long_from is not None and _factors(scaling.long_from, context) == "long"]
        divisors = checkpoint.floats(name, len(values)).float()
        if not (divisors > 0).all():
            raise StartupError(f"The model's {name} is damaged: RoPE's factors must be above 0.")
        values = values / divisors
    if scaling.turning is not None:
        values[scaling.turning :] = 0
    if scaling.ramp is None:
        return values / scaling.factor
    first, last = scaling.ramp
    share = ((torch.arange(len(values)) - first) / max(last - first, 0.001)).clamp(0, 1)
    return values.lerp(values / scaling.factor, share)


def pin_long_rope(config: Any, context: int) -> None:
    """Gives both of long RoPE's settings the chosen value: transformers would switch on the batch's last position."""
    for values in rope_parameters(config).values():
        if values.get("rope_type") == "longrope":
            chosen = _factors(values["original_max_position_embeddings"], context)
            for name in ("factor", "mscale"):
                if f"{chosen}_{name}" in values:
                    values[f"short_{name}"] = values[f"long_{name}"] = values[f"{chosen}_{name}"]


def log_long_rope(spec: ModelSpec, context: int) -> None:
    if (original := spec.long_rope_from) is None:
        return
    factors = _factors(original, context)
    message = f"Long RoPE uses its {factors} factors for every request, since the context is {context} tokens."
    if factors == "long":
        message += f" A max-model-len of {original} or less selects the short ones, which suit short texts better."
    structlog.get_logger().info(
        "long_rope_chosen", message=message, factors=factors, max_model_len=context, original_length=original
    )


def _factors(original: int, context: int) -> str:
    return "long" if context > original else "short"
