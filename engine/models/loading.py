"""Loads a model by the path that its spec names, and says which that is."""

from collections.abc import Callable
from pathlib import Path

import structlog

from cache.layout import Places
from engine.kernels.interface import Backend
from engine.models.decoder import Decoder
from engine.models.interface import Model
from engine.models.layers.compressed_attention import CompressedAttention
from engine.models.precision import Precision
from engine.models.rope import log_long_rope
from engine.models.spec import ModelSpec
from engine.models.stored_weights import describe_weights, warn_of_changes


def load_model(
    spec: ModelSpec,
    folder: Path,
    precision: Precision,
    context: int,
    places: Places,
    backend: Backend,
    draft: bool = False,
) -> Model:
    log, family = structlog.get_logger(), spec.family
    what = f"{family} draft model" if draft else f"{family} model"
    keeps = backend.abilities.keeps_quantized
    weights = describe_weights(spec, precision, keeps)
    warn_of_changes(spec, precision, keeps, draft)
    model: Model
    if spec.generic is None:
        model = Decoder(spec, folder, precision, context, places, backend)
        message = f"Loaded a {what} in {weights} on the tuned path."
        log.info("model_loaded", message=message, path="tuned", family=family, dtype=precision.dtype)
    else:
        model = _generic_class(spec)(spec, folder, precision, context, places, backend)
        varies = "" if _is_deepseek(spec) else ", and the last digits of its results can vary with the batch"
        message = (
            f"Loaded a {what} in {weights} on the generic path, because {spec.generic.reason}. "
            f"That path is slower{varies}."
        )
        log.warning("slower_path", message=message, path="generic", family=family, dtype=precision.dtype)
    log_long_rope(spec, context)
    return model


def _is_deepseek(spec: ModelSpec) -> bool:
    return isinstance(spec.layers[0].mixer, CompressedAttention)


def _generic_class(spec: ModelSpec) -> Callable[[ModelSpec, Path, Precision, int, Places, Backend], Model]:
    """Either imports transformers, which takes seconds."""
    if _is_deepseek(spec):
        from engine.models.generic.deepseek.model import DeepseekModel

        return DeepseekModel
    from engine.models.generic.model import GenericModel

    return GenericModel
