"""What an engine is made of, and how that is built on the CPU."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from cache.layout import Places
from cache.storage import SlabStorage
from config.machine import free_memory
from config.settings import Settings
from engine.embedding.queue import Encode
from engine.execution.runner import Runner
from engine.execution.sampler import Sampler
from engine.kernels.interface import Backend
from engine.messages import Machine, Start
from engine.models.interface import Model
from engine.models.loading import load_model
from engine.models.spec import ModelSpec
from engine.startup.cpu import choose_backend
from engine.startup.planning import MemoryPlan, plan_memory


class Models(NamedTuple):
    target: Model
    draft: Model | None
    encode: Encode | None


@dataclass(frozen=True)
class Parts:
    machine: Machine
    plan: MemoryPlan
    backend: Backend
    storage: SlabStorage
    models: Models
    sampler: type[Sampler] = Sampler
    runner: Callable[..., Runner] = Runner
    check_device: Callable[[], None] = lambda: None  # raises if a failed step has left the device unusable


def parts_on_cpu(settings: Settings, start: Start, machine: Machine) -> Parts:
    draft = start.draft.spec if start.draft else None
    plan = plan_memory(settings, start.spec, machine.threads, machine.free_bytes, draft, start.encoder)
    backend = choose_backend(settings, plan.precision, machine.threads, plan.reserve_bytes)

    def may_grow(committed_bytes: int, more_bytes: int) -> bool:
        return plan.may_grow(committed_bytes, more_bytes, free_memory())

    storage = SlabStorage(plan.layout.block_bytes, may_grow if plan.blocks is None else None)
    models = load_models(settings, start, plan, backend)
    if backend.name == "cpu" and settings.attention == "fused":
        torch.set_num_threads(1)  # its idle threads spin, on the cores that the kernels need next
    return Parts(machine, plan, backend, storage, models)


def load_models(settings: Settings, start: Start, plan: MemoryPlan, backend: Backend) -> Models:
    def load(spec: ModelSpec, folder: str, places: Places) -> Model:
        return load_model(spec, Path(folder), spec.resolve_precision(settings), plan.max_model_len, places, backend)

    target = load(start.spec, start.folder, plan.places[0])
    draft = load(start.draft.spec, start.draft.folder, plan.places[1]) if start.draft else None
    if start.encoder is None:
        return Models(target, draft, None)
    from engine.embedding.encoder import Encoder  # imports transformers, which takes seconds

    return Models(target, draft, Encoder(start.encoder, backend).encode)
