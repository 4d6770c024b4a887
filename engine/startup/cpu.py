"""Builds an engine's components on the CPU: chooses the back end, says which it is, and loads the models."""

import structlog
import torch

from cache.storage import SlabStorage
from config.errors import StartupError
from config.machine import free_memory
from config.settings import Settings
from config.topology import assign_cores, describe_cores, read_cores
from engine.kernels.interface import Backend
from engine.kernels.reference.backend import ReferenceBackend
from engine.messages import GeneratorModel, Machine
from engine.models.encoder_spec import EncoderSpec
from engine.models.precision import Precision
from engine.startup.components import Components, load_models
from engine.startup.placement import lacks
from engine.startup.planning import plan_memory

GATHER_ASKED = "Attention copies keys and values out of the cache, as the attention setting asks."
_REINSTALL = (
    "Install a C++ compiler (g++ or clang++), and then run make again, or pip install Octavo from its source with "
    "--force-reinstall --no-deps --no-cache-dir so that pip does not reuse its earlier build."
)
_WORDS = " It multiplies {} as 16-bit integers; --dtype {} keeps to floats, more slowly."


def build_on_cpu(
    settings: Settings, generator: GeneratorModel, encoders: tuple[EncoderSpec, ...], machine: Machine
) -> Components:
    draft = generator.draft.spec if generator.draft else None
    free = machine.memory
    plan = plan_memory(settings, generator.spec, machine.threads, free.host, draft, encoders, cgroup_bytes=free.cgroup)
    backend = choose_backend(settings, plan.precision, machine.threads, plan.reserve_bytes, bool(generator.spec.stored))
    if lacking := lacks(backend.abilities, settings, [generator.spec] if draft is None else [generator.spec, draft]):
        raise StartupError(f"The {backend.name} back end lacks {' and '.join(lacking)}.")

    def may_grow(committed_bytes: int, more_bytes: int) -> bool:
        return plan.may_grow(committed_bytes, more_bytes, free_memory())

    storage = SlabStorage(plan.layout.block_bytes, may_grow if plan.blocks is None else None)
    models = load_models(settings, generator, encoders, plan, backend)
    finish_loading(settings, backend)
    return Components(machine, plan, backend, storage, models)


def finish_loading(settings: Settings, backend: Backend) -> None:
    backend.wait()
    if backend.name == "cpu" and settings.attention == "fused":
        torch.set_num_threads(1)  # its idle threads spin, on the cores that the kernels need next


def choose_backend(
    settings: Settings, precision: Precision, threads: int, reserve_bytes: int, quantized: bool = False
) -> Backend:
    """`quantized` tells that the model's matrices arrive so."""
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

    runnable = native.instruction_sets()
    chosen = runnable[0] if settings.kernels == "auto" else settings.kernels
    if chosen not in runnable:
        raise StartupError(f"kernels is {chosen}, but this processor can run only {', '.join(runnable)}.")
    if chosen != runnable[0]:
        log_slower_path(
            chosen, f"Using {chosen} kernels, as the kernels setting asks, where {runnable[0]} would be faster."
        )
    if settings.attention == "gather":
        log_slower_path("gather", GATHER_ASKED)
    words = chosen in ("avx2", "avxvnni") and (settings.dtype, precision.dtype, precision.bits) == (
        "auto",
        "bfloat16",
        None,
    )
    fused = settings.attention == "fused"
    word_attention = fused and chosen.startswith("avx") and settings.dtype == "auto"
    rounded = ["matrices"] * (words and not quantized)
    rounded += ["the usual sizes of attention"] * (word_attention and precision.dtype != "float32")
    remark = _WORDS.format(" and ".join(rounded), precision.dtype) if rounded else ""
    cores = assign_cores(read_cores(), threads) if settings.pin_threads else []
    _announce(CpuBackend.name, chosen, threads, describe_cores(cores) + remark)
    return CpuBackend(chosen, threads, reserve_bytes, fused, words, word_attention, cores)


def _reference(settings: Settings, threads: int, reason: str) -> Backend:
    if settings.quantization and not ReferenceBackend.abilities.quantizes:
        raise StartupError(f"quantization is {settings.quantization}, which the reference back end lacks. {reason}")
    log_slower_path("reference", f"Running on the slow reference back end, whose results vary with the batch. {reason}")
    _announce(ReferenceBackend.name, None, threads)
    return ReferenceBackend()


def log_slower_path(path: str, message: str) -> None:
    structlog.get_logger().warning("slower_path", message=message, path=path)


def _announce(backend: str, instruction_set: str | None, threads: int, remark: str = "") -> None:
    kernels = f" with {instruction_set} kernels" if instruction_set else ""
    structlog.get_logger().info(
        "backend_ready",
        message=f"Using the {backend} back end{kernels} on {threads} thread{'s' * (threads > 1)}.{remark}",
        backend=backend,
        instruction_set=instruction_set,
        threads=threads,
    )
