"""What an engine is made of, on any device."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from cache.layout import Places
from cache.storage import SlabStorage
from config.settings import Settings
from engine.kernels.interface import Backend
from engine.messages import Machine, Start
from engine.models.interface import Model
from engine.models.loading import load_model
from engine.models.spec import ModelSpec
from engine.startup.planning import MemoryPlan

if TYPE_CHECKING:
    from engine.embedding.encoder import Encoder


class Models(NamedTuple):
    target: Model
    draft: Model | None
    encoder: "Encoder | None"


class Components(NamedTuple):
    machine: Machine
    plan: MemoryPlan
    backend: Backend
    storage: SlabStorage
    models: Models


def load_models(settings: Settings, start: Start, plan: MemoryPlan, backend: Backend) -> Models:
    def load(spec: ModelSpec, folder: str, places: Places, draft: bool = False) -> Model:
        precision = spec.resolve_precision(settings)
        return load_model(spec, Path(folder), precision, plan.max_model_len, places, backend, draft)

    target = load(start.spec, start.folder, plan.places[0])
    draft = load(start.draft.spec, start.draft.folder, plan.places[1], draft=True) if start.draft else None
    if start.encoder is None:
        return Models(target, draft, None)
    from engine.embedding.encoder import Encoder  # imports transformers, which takes seconds

    return Models(target, draft, Encoder(start.encoder, backend))
