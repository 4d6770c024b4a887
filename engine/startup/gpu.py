"""Builds a worker's models on the GPU: checks the kernels, loads, profiles a step, and plans with what is left."""

from collections.abc import Callable

import structlog
import torch
from msgspec.structs import replace

from cache.storage import SlabStorage
from config.errors import first_line
from config.settings import Settings
from engine.kernels.cuda.backend import CudaBackend
from engine.kernels.cuda.card import Card
from engine.messages import GeneratorModel, Machine
from engine.models.encoder_spec import EncoderSpec
from engine.models.precision import Precision
from engine.models.spec import ModelSpec
from engine.startup import self_check
from engine.startup.components import DeviceParts, build_executor, load_models
from engine.startup.cpu import GATHER_ASKED, log_slower_path
from engine.startup.device_choice import warn_of_cpu
from engine.startup.planning import MemoryPlan, drawn_rows, plan_memory
from engine.startup.warm_up import warm_up

_Check = Callable[[CudaBackend, ModelSpec, Precision], str | None]


def build_on_gpu(
    settings: Settings,
    generator: GeneratorModel,
    encoders: tuple[EncoderSpec, ...],
    machine: Machine,
    estimate: MemoryPlan,
    card: Card,
) -> DeviceParts | None:
    """Builds the one stage of the `estimate`, or returns None after a warning if the kernels cannot be trusted."""
    gpu = estimate.gpu
    assert gpu is not None
    draft = generator.draft.spec if generator.draft else None
    specs = [generator.spec] if draft is None else [generator.spec, draft]
    backend = _checked_backend(settings, specs, estimate.reserve_bytes, card)
    if backend is None:
        return None
    _announce(backend, machine.threads)
    models = load_models(settings, generator, encoders, estimate, [backend])
    card.release_cached()

    warm_up(settings, generator, models, estimate, backend)
    card.wait()
    backend.launches.update(fused=0, gather=0)
    working_bytes = card.cached_bytes()  # the widest step's, which slabs must leave to it
    if gpu.profiled_free_bytes is None:  # a successor keeps to the first worker's figure
        gpu = replace(gpu, profiled_free_bytes=card.free_bytes())
    plan = plan_memory(settings, generator.spec, gpu.multiprocessors, gpu.free_bytes, draft, encoders, gpu)

    def may_grow(committed_bytes: int, more_bytes: int) -> bool:
        return plan.may_grow(committed_bytes, more_bytes, card.free_bytes() + card.cached_bytes() - working_bytes)

    # Other processes can take a GPU's memory at any time, so a bounded pool has to ask too.
    storage = SlabStorage(plan.layout.block_bytes, may_grow, card.device)
    executor = build_executor(generator, models, [backend], [storage])
    return DeviceParts(machine=replace(machine, gpu=gpu), plan=plan, executor=executor, models=models)


def _checked_backend(settings: Settings, specs: list[ModelSpec], reserve_bytes: int, card: Card) -> CudaBackend | None:
    """Makes a back end with what has passed the self-check, or returns None if the kernels have not.

    It gives up as little as it can: the graphs, then fused attention, and last the GPU.
    """
    dtype = getattr(torch, specs[0].resolve_precision(settings).dtype)

    def find_fault(check: _Check, fused: bool, graphs: bool = False) -> str | None:
        try:
            backend = CudaBackend(card, reserve_bytes, self_check.GRAPH_ROWS, fused, graphs, dtype)
        except RuntimeError as error:  # an earlier kernel's fault has made the device unusable
            return first_line(error)
        for spec in specs:
            if fault := check(backend, spec, spec.resolve_precision(settings)):
                return fault
        return None

    wants_fused = settings.attention == "fused"
    fused_fault = find_fault(self_check.check_attention, fused=True) if wants_fused else None
    fused = wants_fused and not fused_fault
    graph_fault = find_fault(self_check.check_graphs, fused=True, graphs=True) if fused else None
    # Last, so that it also finds a device that the others have broken.
    fatal_fault = find_fault(self_check.check_kernels, fused)
    if not fatal_fault and not fused:
        fatal_fault = find_fault(self_check.check_attention, fused=False)
    if fatal_fault:
        warn_of_cpu(f"the GPU's kernels failed their self-check: {fatal_fault}")
        return None
    if not fused:
        failed = f"Attention copies keys and values, because the fused kernel failed its self-check: {fused_fault}."
        log_slower_path("gather", failed if wants_fused else GATHER_ASKED)
    if graph_fault:
        log_slower_path("no_graphs", f"Decoding without CUDA graphs, which failed their self-check: {graph_fault}.")
    return CudaBackend(card, reserve_bytes, drawn_rows(settings), fused, not graph_fault, dtype)


def _announce(backend: CudaBackend, threads: int) -> None:
    card = backend.card
    structlog.get_logger().info(
        "backend_ready",
        message=f"Using the cuda back end on {card.name}. It has passed its self-check, but is otherwise untested "
        "on a GPU. The last digits of its results can vary with the batch.",
        backend=backend.name,
        instruction_set=None,
        threads=threads,
        device=card.name,
        multiprocessors=card.multiprocessors,
        graph_rows=backend.buckets,
    )
