"""Decides whether a worker maps its weights from the weight cache."""

from config.settings import Settings
from engine.models.weight_cache.folder import WeightCache, cache_folder
from engine.startup.planning import MemoryPlan


def weight_cache_for(settings: Settings, plan: MemoryPlan) -> WeightCache | None:
    """The weight cache, if the settings name its folder."""
    folder = cache_folder(settings)
    if folder is None or settings.weight_cache == "auto":
        return None
    return WeightCache(folder, None if settings.weight_cache_budget == "auto" else settings.weight_cache_budget)
