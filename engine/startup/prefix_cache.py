"""Builds the paged cache, with its tier on disk where the settings and the device allow one, and says which."""

from collections.abc import Callable

import structlog

from cache.disk.files import BlockFiles, blocks_folder
from cache.disk.tiered import TieredCache
from cache.paged import PagedCache
from cache.pool import BlockPool
from config.settings import Settings, variable
from config.sizes import format_size
from engine.messages import GeneratorModel, Machine
from engine.models.encoder_spec import EncoderSpec
from engine.startup.block_identity import BlockIdentity
from engine.startup.components import Components
from engine.startup.device_choice import build_components


def build_with_cache(
    settings: Settings,
    generator: GeneratorModel,
    encoders: tuple[EncoderSpec, ...],
    first: Machine | None,
    wake: Callable[[], object],
) -> tuple[Components, PagedCache, dict[int, bytes]]:
    """The last is a digest for each adapter, where blocks go to disk."""
    budget, log = settings.disk_cache_budget, structlog.get_logger()
    identity = BlockIdentity(settings, generator) if budget else None
    components = build_components(settings, generator, encoders, first)
    plan = components.plan
    layout, pool = plan.layout, BlockPool(plan.blocks, plan.slab_blocks, components.storage)
    obstacle = _obstacle(settings, components) if identity else None
    if obstacle and first is None:
        message = f"Ignoring disk-cache-budget, since {obstacle}."
        log.warning("setting_ignored", message=message, setting=variable("disk_cache_budget"), using=0)
    if obstacle or not (identity and settings.data_dir):
        return components, PagedCache(layout, pool), {}
    digest, adapters = identity.digests(components)
    files = BlockFiles(
        blocks_folder(settings.data_dir, settings.model_names[0] if settings.models else None),
        digest,
        layout.block_bytes,
    )
    cache = TieredCache(layout, pool, components.storage, files, budget, wake)
    if first is None:
        found, most = cache.catalog.bytes, budget // files.file_bytes
        message = f"The prefix cache keeps up to {most} blocks ({format_size(budget)}) in {files.folder}, "
        message += f"which holds {format_size(found)}."
        log.info("disk_cache_ready", message=message, budget_bytes=budget, blocks=most, found_bytes=found)
    return components, cache, adapters


def _obstacle(settings: Settings, components: Components) -> str | None:
    if components.plan.gpu:
        return "blocks go to disk only with --device cpu"
    if not settings.enable_prefix_caching:
        return "prefix caching is off"
    layout = components.plan.layout
    if settings.disk_cache_budget <= (least := layout.least_blocks * layout.block_bytes):
        return f"the shortest prefix takes more than {format_size(least)}"
    return None
