"""What the log and the plan say of weights that arrive quantized. Needs no torch."""

from collections import Counter

import structlog

from config.sizes import format_size
from engine.models.precision import DTYPE_BYTES, Precision
from engine.models.spec import ModelSpec


def weights_by_format(spec: ModelSpec) -> dict[str, int]:
    """The number of weights in each quantized format, the commonest first."""
    weights = Counter[str]()
    for stored in spec.stored:
        weights[stored.format.name] += stored.weights
    return dict(weights.most_common())


def describe_weights(spec: ModelSpec, precision: Precision, keeps_quantized: bool) -> str:
    """Names the types in which the weights are held, in words that can follow "a model in"."""
    weights = weights_by_format(spec)
    if not (weights and keeps_quantized):
        return str(precision)
    formats = list(weights)
    if len(weights) > 1:
        total = sum(weights.values())
        formats = [f"{name} ({count / total:.0%})" for name, count in weights.items()]
    return f"{', '.join(formats)} with its cache in {precision.cache_dtype}"


def warn_of_changes(spec: ModelSpec, precision: Precision, keeps_quantized: bool, draft: bool = False) -> None:
    """Warns wherever what is held differs from what the file or the settings would lead one to expect."""
    log = structlog.get_logger()
    formats = list(weights_by_format(spec))
    weights = "draft model's weights" if draft else "weights"
    if formats and not keeps_quantized:
        size = sum(each.weights for each in spec.stored) * DTYPE_BYTES[precision.dtype]
        message = (
            f"The {weights} in {', '.join(formats)} are widened to {precision.dtype}, which takes {format_size(size)}, "
            "because the reference back end cannot multiply them as they are."
        )
        log.warning("weights_widened", message=message, formats=formats, dtype=precision.dtype, bytes=size)
    if formats and keeps_quantized and precision.quantization:
        message = (
            f"quantization is {precision.quantization}, but the {weights} in {', '.join(formats)} are not quantized "
            "twice. It applies only to matrices that are stored as floats."
        )
        log.warning(
            "setting_ignored",
            message=message,
            setting="quantization",
            value=precision.quantization,
            using=", ".join(formats),
        )
