"""Builds the components of a worker that generates: its models on the GPU or the CPU, and then its paged cache."""

import contextlib
import gc
from collections.abc import Callable
from pathlib import Path

import structlog
import torch

from cache.disk.files import BlockFiles, blocks_folder
from cache.disk.tiered import TieredCache
from cache.paged import PagedCache
from cache.pool import BlockPool
from config.errors import StartupError, first_line
from config.machine import default_threads, measure_memory
from config.settings import Settings, variable
from config.sizes import format_size
from engine.kernels.cuda.card import Card, find_card
from engine.messages import GeneratorModel, Machine
from engine.models.encoder_spec import EncoderSpec
from engine.startup.block_identity import BlockIdentity
from engine.startup.components import Components, DeviceParts
from engine.startup.cpu import build_on_cpu
from engine.startup.device_choice import decline_gpu, plan_on_gpu
from engine.startup.planning import MemoryPlan


def build_components(
    settings: Settings,
    generator: GeneratorModel,
    encoders: tuple[EncoderSpec, ...],
    first_machine: Machine | None,
    wake: Callable[[], object],
) -> Components:
    """Plans, loads and puts together all that generating needs.

    A successor gets what the first worker found as `first_machine`, and does not log again what that one has.
    Another thread calls `wake` when it has written every pending block to disk.
    """
    identity = BlockIdentity(settings, generator) if settings.disk_cache_budget else None
    parts = _build_on_device(settings, generator, encoders, first_machine)
    plan = parts.plan
    storage = parts.executor.storage
    pool = BlockPool(plan.blocks, plan.slab_blocks, storage)
    obstacle = _disk_obstacle(settings, plan) if identity else None
    if obstacle and first_machine is None:
        _warn_of_no_disk(obstacle)
    cache: PagedCache
    if identity and settings.data_dir and not obstacle:
        digests = identity.digests(plan, parts.executor.stages[0].backend.name)
        files = BlockFiles(_blocks_folder(settings, settings.data_dir), digests.model, plan.layout.block_bytes)
        cache = TieredCache(plan.layout, pool, storage, files, settings.disk_cache_budget, wake)
        adapter_digests = digests.adapters
        if first_machine is None:
            _log_disk(files, settings.disk_cache_budget, cache.catalog.bytes)
    else:
        cache = PagedCache(plan.layout, pool)
        adapter_digests = {}
    return Components(
        machine=parts.machine,
        plan=plan,
        executor=parts.executor,
        cache=cache,
        adapter_digests=adapter_digests,
        encoders=parts.models.encoders,
        tower=parts.models.tower,
        tower_failure=parts.models.tower_failure,
    )


def _build_on_device(
    settings: Settings, generator: GeneratorModel, encoders: tuple[EncoderSpec, ...], first_machine: Machine | None
) -> DeviceParts:
    """Builds on the GPU where the settings and the machine allow it, and otherwise on the CPU.

    A worker's successor stays on its device, since the front end has promised that plan's context.
    """
    machine = first_machine or Machine(measure_memory(), settings.threads or default_threads())
    torch.set_num_threads(machine.threads)
    on_gpu = None
    if first_machine is None and settings.device != "cpu":
        on_gpu = _try_gpu(settings, generator, encoders, machine)
    elif first_machine is not None and first_machine.gpu is not None:
        on_gpu = _try_gpu(settings.model_copy(update={"device": "cuda"}), generator, encoders, machine)
        if on_gpu is None:
            raise StartupError("The GPU that the last worker used no longer passes the self-check.")
    return on_gpu or build_on_cpu(settings, generator, encoders, machine)


def _try_gpu(
    settings: Settings, generator: GeneratorModel, encoders: tuple[EncoderSpec, ...], machine: Machine
) -> DeviceParts | None:
    """Builds on the GPU, or returns None to leave the model to the CPU."""
    card = find_card(may_interpret=settings.device == "cuda")
    found = (machine.gpu or card.describe()) if isinstance(card, Card) else card
    draft = generator.draft.spec if generator.draft else None
    plan = plan_on_gpu(settings, found, generator.spec, draft, encoders)
    if plan is None:
        return None
    assert isinstance(card, Card)
    try:
        from engine.startup.gpu import build_on_gpu  # imports Triton

        return build_on_gpu(settings, generator, encoders, machine, plan, card)
    except torch.OutOfMemoryError:
        reason = f"the {card.name} ran out of memory while loading the model or trying its widest step"
    except Exception as error:  # whatever it is, the CPU may not mind
        if isinstance(error, StartupError) and settings.device == "cuda":
            raise
        reason = f"starting on the {card.name} failed ({first_line(error)})"
    decline_gpu(settings, reason)
    gc.collect()  # of what was loaded
    with contextlib.suppress(RuntimeError):  # the device may be broken
        card.release_cached()
    return None


def _disk_obstacle(settings: Settings, plan: MemoryPlan) -> str | None:
    """Why blocks cannot go to disk, or None if they can."""
    if plan.gpu:
        return "blocks go to disk only with --device cpu"
    if not settings.enable_prefix_caching:
        return "prefix caching is off"
    least_bytes = plan.layout.least_blocks * plan.layout.block_bytes
    if settings.disk_cache_budget <= least_bytes:
        return f"the shortest prefix takes more than {format_size(least_bytes)}"
    return None


def _blocks_folder(settings: Settings, data_dir: str) -> Path:
    """Where this model's blocks lie. Among several models, each has a folder of its own."""
    return blocks_folder(data_dir, settings.model_names[0] if settings.models else None)


def _warn_of_no_disk(obstacle: str) -> None:
    message = f"Ignoring disk-cache-budget, since {obstacle}."
    structlog.get_logger().warning("setting_ignored", message=message, setting=variable("disk_cache_budget"), using=0)


def _log_disk(files: BlockFiles, budget: int, found_bytes: int) -> None:
    blocks = budget // files.file_bytes
    message = (
        f"The prefix cache keeps up to {blocks} blocks ({format_size(budget)}) in {files.folder}, "
        f"which holds {format_size(found_bytes)}."
    )
    structlog.get_logger().info(
        "disk_cache_ready", message=message, budget_bytes=budget, blocks=blocks, found_bytes=found_bytes
    )
