"""RoPE's frequencies, fixed at start, so that a cached key never depends on later tokens or on other rows."""

import math
from typing import Any, Literal

import structlog
import torch

from config.errors import StartupError
from engine.models.checkpoints.reader import Checkpoint
from engine.models.rope_spec import LinearScaling, Llama3, LongRope, Rope, Yarn, rope_parameters
from engine.models.spec import ModelSpec


def frequencies(rope: Rope, checkpoint: Checkpoint, context: int) -> tuple[torch.Tensor, float]:
    """Radians per position for each pair of dimensions, and the factor on cosines and sines.

    For a config, the order of the operations gives transformers' own float32 values.
    """
    is_long = rope.long_from is not None and _long_rope_choice(rope.long_from, context) == "long"
    periods = rope.theta ** (torch.arange(0, rope.dims, 2, dtype=torch.float32) / rope.dims)  # positions per radian
    values = 1.0 / periods
    if rope.divisors:
        values /= _read_divisors(checkpoint, rope.divisors[1 if is_long else 0], len(values))
    match rope.scaling:
        case LinearScaling(factor, turning):
            values /= factor
            if turning is not None:
                values[turning:] = 0
        case Yarn() as yarn:
            values = _yarn(yarn, values, periods)
        case Llama3() as llama3:
            values = _llama3(llama3, values)
        case LongRope(short, long):
            values = 1.0 / (torch.tensor(long if is_long else short, dtype=torch.float32) * periods)
    return values, rope.magnitude


def _read_divisors(checkpoint: Checkpoint, name: str, pairs: int) -> torch.Tensor:
    divisors = checkpoint.floats(name, pairs).float()
    if not (divisors > 0).all():
        raise StartupError(f"The model's {name} is damaged: RoPE's factors must be above 0.")
    return divisors


def _yarn(yarn: Yarn, values: torch.Tensor, periods: torch.Tensor) -> torch.Tensor:
    width = (yarn.last - yarn.first) or 0.001
    slowed_share = ((torch.arange(len(values)) - yarn.first) / width).clamp(0, 1)
    if yarn.fused:
        return values.lerp(values / yarn.factor, slowed_share)
    slowed = 1.0 / (yarn.factor * periods)
    kept_share = 1 - slowed_share
    return slowed * (1 - kept_share) + values * kept_share


def _llama3(scaling: Llama3, values: torch.Tensor) -> torch.Tensor:
    original = scaling.original_context
    wavelengths = 2 * math.pi / values  # positions per turn
    kept_share = (original / wavelengths - scaling.fewest_turns) / (scaling.most_turns - scaling.fewest_turns)
    blended = (1 - kept_share) * values / scaling.factor + kept_share * values
    kept_or_blended = torch.where(wavelengths < original / scaling.most_turns, values, blended)
    return torch.where(wavelengths > original / scaling.fewest_turns, values / scaling.factor, kept_or_blended)


def pin_long_rope(config: Any, context: int) -> None:
    """Makes a config for the generic path use the same long RoPE factors for every batch.

    Both its short and its long settings get the chosen value, since transformers switches on a batch's last position.
    """
    for values in rope_parameters(config).values():
        if values.get("rope_type") == "longrope":
            chosen = _long_rope_choice(values["original_max_position_embeddings"], context)
            for name in ("factor", "mscale"):
                if f"{chosen}_{name}" in values:
                    values[f"short_{name}"] = values[f"long_{name}"] = values[f"{chosen}_{name}"]


def log_long_rope(spec: ModelSpec, context: int) -> None:
    """Says which factors a model with long RoPE uses at this context."""
    if (original := spec.long_rope_from) is None:
        return
    factors = _long_rope_choice(original, context)
    message = f"Long RoPE uses its {factors} factors for every request, since the context is {context} tokens."
    if factors == "long":
        message += f" A max-model-len of {original} or less selects the short ones, which suit short texts better."
    structlog.get_logger().info(
        "long_rope_chosen", message=message, factors=factors, max_model_len=context, original_length=original
    )


def _long_rope_choice(original: int, context: int) -> Literal["short", "long"]:
    return "long" if context > original else "short"
