"""What an engine is made of, on any device."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import structlog
import torch

from cache.layout import Places
from cache.storage import SlabStorage
from config.errors import StartupError, first_line
from config.settings import Settings
from engine.embedding.encoder import Encoder, load_encoders
from engine.kernels.interface import Backend
from engine.messages import GeneratorModel, Machine
from engine.models.encoder_spec import EncoderSpec, Role
from engine.models.interface import Model
from engine.models.loading import load_model
from engine.models.spec import ModelSpec
from engine.startup.planning import MemoryPlan

if TYPE_CHECKING:
    from engine.models.vision.encoder import ImageEncoder


class Models(NamedTuple):
    target: Model
    draft: Model | None
    encoders: dict[Role, Encoder]
    tower: "ImageEncoder | str | None"  # or why it cannot be run


class Components(NamedTuple):
    machine: Machine
    plan: MemoryPlan
    backend: Backend
    storage: SlabStorage
    models: Models


def load_models(
    settings: Settings, generator: GeneratorModel, encoders: tuple[EncoderSpec, ...], plan: MemoryPlan, backend: Backend
) -> Models:
    def load(spec: ModelSpec, folder: str, places: Places, draft: bool = False) -> Model:
        precision = spec.resolve_precision(settings)
        return load_model(spec, Path(folder), precision, plan.max_model_len, places, backend, draft)

    target = load(generator.spec, generator.folder, plan.places[0])
    draft = load(generator.draft.spec, generator.draft.folder, plan.places[1], draft=True) if generator.draft else None
    loaded = load_encoders(encoders, backend)
    return Models(target, draft, loaded, _load_tower(settings, generator, backend) if generator.spec.vision else None)


def _load_tower(settings: Settings, generator: GeneratorModel, backend: Backend) -> "ImageEncoder | str":
    """Or why it cannot be run. That is no reason to do without the text model."""
    from engine.models.vision.encoder import ImageEncoder  # imports transformers, which takes seconds
    from engine.models.vision.reading import read_tower

    folder, dtype, log = (
        Path(generator.folder),
        generator.spec.resolve_precision(settings).dtype,
        structlog.get_logger(),
    )
    try:
        encoder = ImageEncoder(read_tower(folder, settings.max_image_tokens), folder, getattr(torch, dtype), backend)
    except Exception as error:
        cause = str(error) if isinstance(error, StartupError) else first_line(error)
        reason = f"its vision tower cannot be loaded ({cause.removesuffix('.')})"
        message = f"{settings.model} also takes images, but only its text model is served, because {reason}."
        log.warning("tower_ignored", message=message, model=settings.model, towers=["images"])
        return reason
    assert generator.spec.vision
    most = generator.spec.vision.most_tokens
    log.info("tower_loaded", message=f"Loaded the vision tower. An image takes up to {most} tokens.", most_tokens=most)
    return encoder
