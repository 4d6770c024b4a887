"""Decides whether a worker maps its weights from the weight cache."""

from config.settings import Settings
from engine.models.weight_cache.folder import WeightCache, cache_folder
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
