"""Loads a model by the path that its spec names, and says which that is."""

from pathlib import Path

import structlog

from cache.layout import LayerKind, LayerPlace
from engine.kernels.interface import Backend
from engine.models.decoder import Decoder
from engine.models.interface import Model
from engine.models.precision import Precision
from engine.models.rope import log_long_rope
from engine.models.spec import ModelSpec


def load_model(
    spec: ModelSpec,
    folder: Path,
    precision: Precision,
    context: int,
    layers: list[tuple[LayerKind, LayerPlace]],
    backend: Backend,
) -> Model:
    """`layers` says what each layer keeps in the cache, and where."""
    log, family = structlog.get_logger(), spec.family
    model: Model
    if spec.generic is None:
        model = Decoder(spec, folder, precision, context, layers, backend)
        message = f"Loaded a {family} model in {precision} on the tuned path."
        log.info("model_loaded", message=message, path="tuned", family=family, dtype=precision.dtype)
    else:
        from engine.models.generic.model import GenericModel  # imports transformers, which takes seconds

        model = GenericModel(spec, folder, precision, context, [place for _, place in layers], backend)
        message = (
            f"Loaded a {family} model in {precision} on the generic path, because {spec.generic.reason}. "
            "That path is slower, and the last digits of its results can vary with the batch."
        )
        log.warning("slower_path", message=message, path="generic", family=family, dtype=precision.dtype)
    log_long_rope(spec, context)
    return model
