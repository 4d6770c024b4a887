"""Builds a worker's models on the CPU: chooses the back end, logs which it is, and loads the weights."""

from typing import NamedTuple

import structlog
import torch

from cache.storage import SlabStorage
from config.errors import StartupError
from config.machine import free_memory
from config.settings import Settings
from config.topology import Core, assign_cores, describe_cores, read_cores
from engine.embedding.encoder import load_encoders
from engine.kernels.interface import Backend
from engine.kernels.reference.backend import ReferenceBackend
from engine.messages import GeneratorModel, Machine
from engine.models.encoder_spec import EncoderSpec
from engine.models.placement import Placement
from engine.models.precision import Precision
from engine.startup.components import EncoderParts, StageParts, assemble_stage, load_models
from engine.startup.device_choice import lacks
from engine.startup.encoder_plan import plan_encoders
from engine.startup.planning import MemoryPlan

GATHER_ASKED = "Attention copies keys and values out of the cache, as the attention setting asks."
_REINSTALL = (
    "Install a C++ compiler (g++ or clang++), and then run make again, or pip install Octavo from its source with "
    "--force-reinstall --no-deps --no-cache-dir so that pip does not reuse its earlier build."
)
_INT16_MATRIX_SETS = ("avx2", "avxvnni")  # which lack bfloat16, and multiply such matrices as 16-bit integers


class OpenedBackend(NamedTuple):
    """A back end on the CPU, and what the log says of it."""

    backend: Backend
    instruction_set: str | None  # None for the reference back end
    description: str  # the end of a sentence that begins with "Using", and any further sentences


def build_stage_on_cpu(
    settings: Settings,
    generator: GeneratorModel,
    encoders: tuple[EncoderSpec, ...],
    machine: Machine,
    plan: MemoryPlan,
    stage: int,
) -> StageParts:
    """Gives one stage of the plan a back end, its weights and a storage."""
    spec = generator.spec
    cache = plan.stage_caches[stage]
    threads, cores = _share_of_cores(settings, machine, plan.placement, stage)
    backend = choose_backend(settings, plan.precision, threads, cache.workspace_bytes, bool(spec.stored), cores)
    if lacking := lacks(backend.abilities, settings, [spec, generator.draft.spec] if generator.draft else [spec]):
        raise StartupError(f"The {backend.name} back end lacks {' and '.join(lacking)}.")
    models = load_models(settings, generator, encoders, plan, stage, backend)
    finish_loading(settings, backend)
    storage = host_storage(plan, stage)
    return StageParts(stage=assemble_stage(generator, plan, stage, models, backend, storage), models=models)


def _share_of_cores(settings: Settings, machine: Machine, placement: Placement, stage: int) -> tuple[int, list[Core]]:
    """A stage's number of threads, and the cores that they are pinned to, if any. Neighbours share a memory node."""
    own = placement.stages[stage]
    if own.node is not None:
        return own.threads, _pinned_cores(settings, own.threads)
    first = sum(earlier.threads for earlier in placement.stages[:stage])
    return own.threads, _pinned_cores(settings, machine.threads)[first : first + own.threads]


def _pinned_cores(settings: Settings, threads: int) -> list[Core]:
    return assign_cores(read_cores(), threads) if settings.pin_threads else []


def build_encoders_on_cpu(settings: Settings, specs: tuple[EncoderSpec, ...], machine: Machine) -> EncoderParts:
    """Plans and loads embedding and reranking models that are served alone."""
    plan = plan_encoders(settings, specs, machine.memory)
    backend = choose_backend(settings, Precision(specs[0].dtype), machine.threads, reserve_bytes=0)
    encoders = load_encoders(specs, backend)
    finish_loading(settings, backend)
    return EncoderParts(machine=machine, plan=plan, backend=backend, encoders=encoders)


def host_storage(plan: MemoryPlan, stage: int) -> SlabStorage:
    """One stage's storage. Only that of an unbounded pool looks at the free memory before it grows."""
    block_bytes = plan.stage_caches[stage].block_bytes

    def on_the_host(own_bytes: int) -> int:
        return own_bytes // block_bytes * plan.device_of(stage).block_bytes

    def may_grow(committed_bytes: int, more_bytes: int) -> bool:
        return plan.may_grow(on_the_host(committed_bytes), on_the_host(more_bytes), free_memory(), stage)

    return SlabStorage(block_bytes, may_grow if plan.blocks is None else None)


def finish_loading(settings: Settings, backend: Backend) -> None:
    """Waits until every weight is packed, and then leaves the cores to the kernels."""
    backend.wait()
    if backend.name == "cpu" and settings.attention == "fused":
        torch.set_num_threads(1)  # its idle threads spin, on the cores that the kernels need next


def choose_backend(
    settings: Settings,
    precision: Precision,
    threads: int,
    reserve_bytes: int,
    quantized: bool = False,
    cores: list[Core] | None = None,
) -> Backend:
    """Makes a back end as `open_backend` does, for a stage or a model without a GPU, and logs which it is."""
    opened = open_backend(settings, precision, threads, reserve_bytes, quantized, cores)
    if opened.instruction_set and settings.attention == "gather":
        log_slower_path("gather", GATHER_ASKED)
    structlog.get_logger().info(
        "backend_ready",
        message=f"Using {opened.description}",
        backend=opened.backend.name,
        instruction_set=opened.instruction_set,
        threads=threads,
    )
    return opened.backend


def open_backend(
    settings: Settings,
    precision: Precision,
    threads: int,
    reserve_bytes: int,
    quantized: bool = False,
    cores: list[Core] | None = None,
    attends: bool = True,
) -> OpenedBackend:
    """Makes the fastest back end that the settings and the processor allow.

    `quantized` tells that the model's matrices arrive so. Without `cores`, it has the machine to itself. One that
    has only experts never `attends`.
    """
    if settings.kernels == "reference":
        return _reference(settings, threads, "The kernels setting asks for it.")
    try:
        import engine.kernels.cpu._native as native
    except ImportError as error:
        missing = isinstance(error, ModuleNotFoundError)
        reason = "The native kernels were not built." if missing else f"The native kernels do not load ({error})."
        if settings.kernels != "auto":
            raise StartupError(f"kernels is {settings.kernels}. {reason} {_REINSTALL}") from error
        return _reference(settings, threads, f"{reason} {_REINSTALL}")
    from engine.kernels.cpu.backend import CpuBackend

    chosen = _choose_instruction_set(settings, native.instruction_sets())
    fused = settings.attention == "fused"
    may_round = settings.dtype == "auto"  # to 16-bit integers
    plain_bfloat16 = precision.dtype == "bfloat16" and precision.bits is None
    int16_matrices = may_round and plain_bfloat16 and chosen in _INT16_MATRIX_SETS
    int16_attention = may_round and attends and fused and chosen.startswith("avx")
    rounded = []
    if int16_matrices and not quantized:
        rounded.append("matrices")
    if int16_attention and precision.dtype != "float32":
        rounded.append("the usual sizes of attention")
    if cores is None:
        cores = _pinned_cores(settings, threads)
    remark = describe_cores(cores)
    if rounded:
        remark += f" It multiplies {' and '.join(rounded)} as 16-bit integers;"
        remark += f" --dtype {precision.dtype} keeps to floats, more slowly."
    backend = CpuBackend(chosen, threads, reserve_bytes, fused, int16_matrices, int16_attention, cores)
    return OpenedBackend(backend, chosen, f"the cpu back end with {chosen} kernels on {_threads(threads)}.{remark}")


def _choose_instruction_set(settings: Settings, runnable: list[str]) -> str:
    """The one that the settings name, or else the first of those that this processor runs, which is the fastest."""
    fastest = runnable[0]
    chosen = fastest if settings.kernels == "auto" else settings.kernels
    if chosen not in runnable:
        raise StartupError(f"kernels is {chosen}, but this processor can run only {', '.join(runnable)}.")
    if chosen != fastest:
        message = f"Using {chosen} kernels, as the kernels setting asks, where {fastest} would be faster."
        log_slower_path(chosen, message)
    return chosen


def _reference(settings: Settings, threads: int, reason: str) -> OpenedBackend:
    """Makes the reference back end, with a warning that gives the reason."""
    if settings.quantization and not ReferenceBackend.abilities.quantizes:
        raise StartupError(f"quantization is {settings.quantization}, which the reference back end lacks. {reason}")
    log_slower_path("reference", f"Running on the slow reference back end, whose results vary with the batch. {reason}")
    return OpenedBackend(ReferenceBackend(), None, f"the reference back end on {_threads(threads)}.")


def log_slower_path(path: str, message: str) -> None:
    structlog.get_logger().warning("slower_path", message=message, path=path)


def _threads(count: int) -> str:
    return "1 thread" if count == 1 else f"{count} threads"
