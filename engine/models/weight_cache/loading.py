"""Loads through the weight cache where that can be done, and otherwise says why not and loads into memory."""

import gc
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import structlog

from config.machine import free_memory
from engine.kernels.interface import Backend
from engine.models.precision import Precision
from engine.models.spec import ModelSpec
from engine.models.weight_cache.errors import CacheUnusableError, ExpertsUnreadableError, NoPlaceForWeightsError
from engine.models.weight_cache.folder import WeightCache

if TYPE_CHECKING:
    from engine.models.weight_cache.model_files import ModelFiles

Loaded = TypeVar("Loaded")


def load_through_cache(
    load: Callable[["ModelFiles | None"], Loaded],
    cache: WeightCache,
    model: Path,
    spec: ModelSpec,
    precision: Precision,
    backend: Backend,
    sizes: dict[str, int],
) -> Loaded:
    """Calls `load` with the model's files for this back end, which have these `sizes`. If that fails, with None."""
    if backend.name != "cpu":
        reason = f"it holds only what the native CPU kernels read, and this is the {backend.name} back end"
        return _load_into_memory(load, cache, spec, reason)
    from engine.kernels.cpu.backend import CpuBackend  # these two import the native kernels
    from engine.models.weight_cache.model_files import ModelFiles

    assert isinstance(backend, CpuBackend)
    try:
        with ModelFiles(cache, model, spec, precision, backend, sizes) as files:
            return load(files)
    except CacheUnusableError as error:
        reason = str(error)
    gc.collect()  # of what was loaded, which may lie on a GPU
    size = sum(sizes.values())
    if size > (free := free_memory()):
        raise NoPlaceForWeightsError(spec.family, size, free, reason)
    return _load_into_memory(load, cache, spec, reason)


def _load_into_memory(
    load: Callable[["ModelFiles | None"], Loaded], cache: WeightCache, spec: ModelSpec, reason: str
) -> Loaded:
    if cache.kept_experts:  # the plan has given the memory of the others away
        raise ExpertsUnreadableError(spec.family, reason)
    warn_of_no_cache(spec, reason)
    return load(None)


def warn_of_no_cache(spec: ModelSpec, reason: str) -> None:
    message = f"The {spec.family} model is loaded into memory without the weight cache, because {reason}."
    structlog.get_logger().warning("weight_cache_unused", message=message, family=spec.family)
