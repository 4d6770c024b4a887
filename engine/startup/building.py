"""Builds a worker's components: its models on GPUs, the CPU or both, and then, if it generates, its paged cache."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import structlog
import torch
from msgspec.structs import replace

from cache.disk.files import BlockFiles, blocks_folder
from cache.disk.tiered import TieredCache
from cache.paged import PagedCache
from cache.pool import BlockPool
from config.errors import StartupError, first_line
from config.machine import default_threads, measure_memory
from config.settings import Settings, variable
from config.sizes import format_size
from engine.kernels.cuda.card import Card, describe_cards, find_cards
from engine.kernels.gpu import NoGpu, survey_gpus
from engine.messages import GeneratorModel, Machine
from engine.models.encoder_spec import EncoderSpec
from engine.models.weight_cache.errors import ExpertsUnreadableError
from engine.models.weight_cache.loading import warn_of_no_cache
from engine.startup.block_identity import BlockIdentity
from engine.startup.components import Components, DeviceParts, EncoderParts
from engine.startup.cpu import build_encoders_on_cpu, build_stage_on_cpu
from engine.startup.device_choice import (
    FoundGpus,
    choose_encoder_plan,
    choose_plan,
    decline_gpu,
    plan_as_loaded,
    plan_on_cpu,
)
from engine.startup.planning import MemoryPlan
from engine.startup.stages import LoadingStages

Parts = TypeVar("Parts", DeviceParts, EncoderParts)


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
        digests = identity.digests(plan, parts.backends, parts.machine.nodes)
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


def build_encoders(settings: Settings, specs: tuple[EncoderSpec, ...], first_machine: Machine | None) -> EncoderParts:
    """Plans and loads embedding and reranking models that are served alone."""
    machine = _machine(settings, first_machine)

    def on_gpu(settings: Settings, found: FoundGpus, cards: dict[int, Card]) -> EncoderParts | None:
        plan = choose_encoder_plan(settings, found, machine, specs)
        if plan.gpu is None:
            return None
        card = cards[plan.gpu.index]
        with _declining_on_error(settings, [card]):
            from engine.startup.gpu import build_encoders_on_gpu  # imports Triton

            return build_encoders_on_gpu(settings, specs, machine, plan, card)
        return None

    return _try_gpu(settings, first_machine, on_gpu) or build_encoders_on_cpu(settings, specs, machine)


def _build_on_device(
    settings: Settings, generator: GeneratorModel, encoders: tuple[EncoderSpec, ...], first_machine: Machine | None
) -> DeviceParts:
    """Builds on any Ray cluster, else with GPUs where the settings and the machine allow it, else on the CPU."""
    if settings.ray_address:
        from engine.startup.cluster.building import build_on_cluster  # imports Ray

        return build_on_cluster(settings, generator, encoders, first_machine)
    machine = _machine(settings, first_machine)
    draft = generator.draft.spec if generator.draft else None

    def on_gpu(settings: Settings, found: FoundGpus, cards: dict[int, Card]) -> DeviceParts | None:
        if machine.placement and cards:
            plan = plan_as_loaded(settings, machine, generator.spec, draft, encoders)
        else:
            plan = choose_plan(settings, found, machine, generator.spec, draft, encoders)
        if plan.gpu is None:
            return None
        assert not isinstance(found, NoGpu)
        with _declining_on_error(settings, [cards[device.gpu.index] for device in plan.devices if device.gpu]):
            from engine.startup.profiling import GpuBuilder  # imports Triton

            with_gpus = replace(machine, gpus=found)
            builder = GpuBuilder(
                settings=settings, generator=generator, encoders=encoders, machine=with_gpus, cards=cards
            )
            return builder.build(plan)
        return None

    on_gpus = _try_gpu(settings, first_machine, on_gpu)
    return on_gpus or _build_on_cpu(settings, generator, encoders, machine, is_successor=first_machine is not None)


def _build_on_cpu(
    settings: Settings,
    generator: GeneratorModel,
    encoders: tuple[EncoderSpec, ...],
    machine: Machine,
    is_successor: bool,
) -> DeviceParts:
    """Plans the memory, and builds every stage of the plan."""
    draft = generator.draft.spec if generator.draft else None
    plan = plan_on_cpu(settings, machine, generator.spec, draft, encoders)
    later = LoadingStages(settings, generator, machine, plan)
    try:
        first = build_stage_on_cpu(settings, generator, encoders, machine, plan, stage=0)
    except ExpertsUnreadableError as error:
        # The front end has promised a successor's context, and further stages are loading by this plan.
        if is_successor or len(plan.placement.stages) > 1:
            raise
        warn_of_no_cache(generator.spec, error.reason)
        return _build_on_cpu(settings, generator, encoders, replace(machine, can_read_experts=False), is_successor)
    executor = later.join(first.stage)
    return DeviceParts(machine=machine, plan=plan, executor=executor, models=first.models, backends=[executor.backend])


def _machine(settings: Settings, first_machine: Machine | None) -> Machine:
    """What this worker plans by. It gives torch that many threads."""
    machine = first_machine or Machine(measure_memory(), settings.threads or default_threads())
    torch.set_num_threads(machine.threads)
    return machine


def _try_gpu(
    settings: Settings,
    first_machine: Machine | None,
    build: Callable[[Settings, FoundGpus, dict[int, Card]], Parts | None],
) -> Parts | None:
    """Looks for GPUs and builds with them, or returns None to leave the models to the CPU.

    `build` gets the cards by their numbers. A worker's successor keeps to the first one's devices, since the front end
    has promised that plan's context.
    """
    first_gpus = first_machine.gpus if first_machine else ()
    if settings.device == "cpu" or (first_machine and not first_gpus):
        return None
    if first_gpus:
        settings = settings.model_copy(update={"device": "cuda"})
    visible = find_cards(may_interpret=settings.device == "cuda")
    if isinstance(visible, NoGpu):
        return build(settings, visible, {})
    cards = {card.index: card for card in visible}
    if gone := [gpu for gpu in first_gpus if gpu.profiled_free_bytes is not None and gpu.index not in cards]:
        raise StartupError(f"The GPU that the last worker used as cuda:{gone[0].index} is no longer there.")
    parts = build(settings, first_gpus or _describe(settings, visible), cards)
    if parts is None and first_gpus:
        raise StartupError("The GPU that the last worker used no longer passes the self-check.")
    if parts is None:
        gc.collect()  # of what was loaded
        for card in visible:
            with contextlib.suppress(RuntimeError):  # the device may be broken
                card.release_cached()
    return parts


def _describe(settings: Settings, cards: list[Card]) -> FoundGpus:
    """The cards' figures. Among several, a child reads them, or this process would hold memory on each for good."""
    if len(cards) > 1 and not cards[0].interpreted:
        return survey_gpus(settings.device)
    return describe_cards(cards)


@contextlib.contextmanager
def _declining_on_error(settings: Settings, cards: list[Card]) -> Iterator[None]:
    """Ends an error on these GPUs with a warning, or with a refusal to start if the settings insist on the GPU."""
    name = f"the {cards[0].name}" if len(cards) == 1 else f"one of the {len(cards)} GPUs"
    try:
        yield
    except torch.OutOfMemoryError:
        decline_gpu(settings, f"{name} ran out of memory while loading the model or trying its widest step")
    except Exception as error:  # whatever it is, the CPU may not mind
        if isinstance(error, StartupError) and settings.device == "cuda":
            raise
        decline_gpu(settings, f"starting on {name} failed ({first_line(error)})")


def _disk_obstacle(settings: Settings, plan: MemoryPlan) -> str | None:
    """Why blocks cannot go to disk, or None if they can."""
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
