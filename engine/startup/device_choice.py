"""Chooses where a worker's models run. Needs no torch: the worker and `octavo plan` ask the same questions."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import structlog

from config.errors import StartupError
from config.settings import Settings
from config.sizes import format_size
from engine.kernels import cuda
from engine.kernels.abilities import ADAPTERS, Abilities
from engine.kernels.gpu import Gpu, NoGpu
from engine.messages import Machine
from engine.models.encoder_spec import EncoderSpec
from engine.models.spec import ModelSpec
from engine.startup.encoder_plan import EncoderPlan, plan_encoders
from engine.startup.planning import USEFUL_TOKENS, MemoryPlan, plan_memory

Plan = TypeVar("Plan", MemoryPlan, EncoderPlan)


class Candidate(NamedTuple):
    """What the choice needs to know of one placement."""

    room_tokens: int  # the context that its memory has room for, or 0
    asked_tokens: int  # the context that the settings ask of it
    loads: bool  # whether it can start at all, with or without room


def choose(candidates: Sequence[Candidate]) -> int:
    """Returns the index of the best candidate. They come in order of preference, and the last is the last resort.

    That is the first with room for the context asked, or else for a useful one. Failing both, it is the one with the
    most room. Where none has any, it is the first that loads, and its pool is unbounded.
    """

    def rank(index: int) -> tuple[int, int]:
        each = candidates[index]
        if each.room_tokens >= each.asked_tokens:
            return 0, 0
        if each.room_tokens >= USEFUL_TOKENS:
            return 1, 0
        if each.room_tokens:
            return 2, -each.room_tokens
        return (3, 0) if each.loads else (4, -index)

    return min(range(len(candidates)), key=rank)


def choose_plan(
    settings: Settings,
    found: Gpu | NoGpu,
    machine: Machine,
    spec: ModelSpec,
    draft: ModelSpec | None,
    encoders: Sequence[EncoderSpec],
) -> MemoryPlan:
    """Plans a model that generates on the best of the devices that the settings allow."""

    def plan_on(gpu: Gpu | None) -> MemoryPlan:
        if gpu:
            return plan_memory(settings, spec, gpu.multiprocessors, gpu.free_bytes, draft, encoders, gpu)
        return plan_on_cpu(settings, machine, spec, draft, encoders)

    models = [spec] if draft is None else [spec, draft]
    dtypes = [model.resolve_precision(settings).dtype for model in models]
    gpu = _usable_gpu(settings, found, lacks(cuda.ABILITIES, settings, models), dtypes)
    return _choose_device(settings, gpu, plan_on)


def choose_encoder_plan(
    settings: Settings, found: Gpu | NoGpu, machine: Machine, encoders: Sequence[EncoderSpec]
) -> EncoderPlan:
    """Plans embedding and reranking models that are served alone, on the best device that the settings allow."""
    gpu = _usable_gpu(settings, found, [], [encoder.dtype for encoder in encoders])
    return _choose_device(settings, gpu, lambda gpu: plan_encoders(settings, encoders, machine.memory, gpu))


def plan_on_cpu(
    settings: Settings, machine: Machine, spec: ModelSpec, draft: ModelSpec | None, encoders: Sequence[EncoderSpec]
) -> MemoryPlan:
    free = machine.memory
    return plan_memory(settings, spec, machine.threads, free.host, draft, encoders, cgroup_bytes=free.cgroup)


def decline_gpu(settings: Settings, reason: str) -> None:
    """Stops the start if the settings insist on the GPU, and otherwise warns that the CPU is used."""
    if settings.device == "cuda":
        raise StartupError(f"device is cuda, but {reason}.")
    warn_of_cpu(reason)


def warn_of_cpu(reason: str) -> None:
    message = f"Running on the CPU and not on the GPU, because {reason}."
    structlog.get_logger().warning("slower_path", message=message, path="cpu")


def lacks(abilities: Abilities, settings: Settings, models: list[ModelSpec]) -> list[str]:
    """What the settings and the models need, and a back end does not declare."""
    lacking = []
    if settings.quantization and not abilities.quantizes:
        lacking.append(f"quantizing as it loads (quantization is {settings.quantization})")
    needed = {label: model.family for model in models for kind in model.kinds for label in kind.labels}
    lacking += [f"{label}, which {family} has" for label, family in needed.items() if label not in abilities.kinds]
    if any(model.adapters for model in models) and ADAPTERS not in abilities.kinds:
        lacking.append(ADAPTERS)
    return lacking


def _usable_gpu(settings: Settings, found: Gpu | NoGpu, models_lack: list[str], dtypes: Sequence[str]) -> Gpu | None:
    """The GPU, if it can do all that the models and the settings ask for. Otherwise it is declined."""
    if isinstance(found, NoGpu):
        if found.present or settings.device == "cuda":
            decline_gpu(settings, found.reason)
        return None
    lacking = list(models_lack)
    if settings.kernels != "auto":
        lacking.append(f"the CPU's kernels (kernels is {settings.kernels})")
    if found.interpreted and "bfloat16" in dtypes:
        lacking.append("bfloat16 under Triton's interpreter (set dtype to float16 or float32)")
    if lacking:
        decline_gpu(settings, f"the cuda back end lacks {' and '.join(lacking)}")
        return None
    return found


def _choose_device(settings: Settings, gpu: Gpu | None, plan_on: Callable[[Gpu | None], Plan]) -> Plan:
    """Makes a plan for each candidate and chooses one. It warns if that passes over the GPU."""
    if gpu is None or settings.device == "cuda":
        return plan_on(gpu)
    try:
        on_gpu = plan_on(gpu)
    except StartupError as error:
        warn_of_cpu(f"of its memory plan: {str(error).removesuffix('.')}")
        return plan_on(None)
    if "model_share" in on_gpu.bounds and _candidate(settings, on_gpu).loads:
        return on_gpu  # among several models, its share is of this device
    try:
        on_cpu = plan_on(None)
    except StartupError:
        return on_gpu
    plans = [on_gpu, on_cpu]
    candidates = [_candidate(settings, plan) for plan in plans]
    chosen = plans[choose(candidates)]
    if chosen is not on_gpu:
        warn_of_cpu(_shortage(on_gpu, gpu, candidates[0]))
    return chosen


def _candidate(settings: Settings, plan: MemoryPlan | EncoderPlan) -> Candidate:
    gpu = plan.gpu
    if isinstance(plan, EncoderPlan):
        asked = plan.max_model_len
    else:
        # A budget in bytes shortens the context on any device, so no placement is to blame for that.
        longest = plan.max_model_len if plan.budget.directive == "bytes" else plan.wanted_model_len
        asked = longest if settings.max_model_len else min(longest, USEFUL_TOKENS)
    has_loaded = gpu is not None and gpu.profiled_free_bytes is not None
    loads = gpu is None or has_loaded or plan.least_bytes <= gpu.free_bytes
    return Candidate(room_tokens=plan.room_tokens, asked_tokens=asked, loads=loads)


def _shortage(plan: MemoryPlan | EncoderPlan, gpu: Gpu, candidate: Candidate) -> str:
    """Why the GPU's plan was passed over."""
    has = f"{format_size(gpu.free_bytes)} free"
    if plan.available_bytes < gpu.free_bytes:
        has += f", of which the settings allow {format_size(plan.available_bytes)}"
    if not candidate.room_tokens:
        return f"the model needs {format_size(plan.least_bytes)} and the {gpu.name} has {has}"
    measured = "" if gpu.profiled_free_bytes is None else ", as measured after loading,"
    return (
        f"the {gpu.name} has {has}, which{measured} leaves room for a context of only {candidate.room_tokens:,} "
        f"tokens, and not {candidate.asked_tokens:,}. To use the GPU with that context, set --device cuda"
    )
