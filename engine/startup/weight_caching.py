"""Decides whether a worker maps its weights from the weight cache, and foresees where it could not."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from config.settings import Settings
from engine.models.spec import ModelSpec
from engine.models.weight_cache.errors import CacheUnusableError, ExpertsUnreadableError, NoPlaceForWeightsError
from engine.models.weight_cache.file_names import HEAD_BLOCK
from engine.models.weight_cache.folder import WeightCache, cache_folder, foresee_room
from engine.models.weight_file_sizes import experts_files, stage_files
from engine.startup.planning import MemoryPlan


def weight_cache_for(settings: Settings, plan: MemoryPlan, stage: int) -> WeightCache | None:
    """A stage's weight cache, if the settings name its folder, or else if the plan has no room without it."""
    folder = cache_folder(settings)
    host = plan.host_of(stage)
    own = plan.placement.stages[stage]
    has_host_weights = own.device == "cpu" or bool(own.cpu_experts)
    is_needed = settings.weight_cache == "auto" and has_host_weights and host is not None and host.maps_weights
    if folder is None or (settings.weight_cache == "auto" and not is_needed):
        return None
    return WeightCache(
        folder=folder,
        budget=None if settings.weight_cache_budget == "auto" else settings.weight_cache_budget,
        is_needed=is_needed,
        kept_experts=host.streaming.kept if has_host_weights and host and host.streaming else None,
    )


def maps_draft_beside(plan: MemoryPlan, stage: int, draft: ModelSpec) -> bool:
    """Whether the draft model uses the same weight cache as this stage, if that has one."""
    stages = plan.placement.stages
    same_host = plan.host_of(stage) is plan.host_of(len(stages) - 1)
    return same_host and stages[-1].device == "cpu" and draft.generic is None


def check_weight_cache(
    settings: Settings, plan: MemoryPlan, spec: ModelSpec, free: int, downloads: Callable[[], dict[Path, int]]
) -> None:
    """Raises what a worker surely would for want of a weight cache, on one machine with `free` bytes of memory.

    `downloads` gives the bytes that are still to come, by their folder.
    """
    if settings.ray_address or spec.generic or settings.kernels == "reference":
        return
    stages = plan.placement.stages
    for place, stage in enumerate(stages):
        cache = weight_cache_for(settings, plan, place)
        if cache is None:
            continue
        if stage.device == "cpu":
            sizes = stage_files(spec, plan.precision, stage.layers)
        else:
            sizes = experts_files(spec, plan.precision, stage.cpu_experts)
        sizes.pop(HEAD_BLOCK, None)  # only the weights may show whether there is a head
        size = sum(sizes.values())
        keeps_to_plan = len(stages) > 1 and plan.gpu is None  # any other may be planned again, without the cache
        if size <= free and not (cache.kept_experts and keeps_to_plan):
            continue
        try:
            with contextlib.suppress(OSError):  # what cannot be measured is left to the worker
                foresee_room(cache, sizes, downloads())
        except CacheUnusableError as error:
            if size > free:
                raise NoPlaceForWeightsError(spec.family, size, free, str(error)) from error
            raise ExpertsUnreadableError(spec.family, str(error)) from error
