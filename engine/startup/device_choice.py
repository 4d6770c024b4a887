"""Decides whether a model runs on the GPU. Needs no torch: the worker and `octavo plan` ask the same questions."""

from collections.abc import Sequence

import structlog

from config.errors import StartupError
from config.settings import Settings
from config.sizes import format_size
from engine.kernels.abilities import ADAPTERS, Abilities
from engine.kernels.gpu import Gpu, NoGpu
from engine.models.encoder_spec import EncoderSpec
from engine.models.spec import ModelSpec
from engine.startup.planning import MemoryPlan, abilities_of, plan_memory


def plan_on_gpu(
    settings: Settings, found: Gpu | NoGpu, spec: ModelSpec, draft: ModelSpec | None, encoders: Sequence[EncoderSpec]
) -> MemoryPlan | None:
    """The memory plan on the GPU, or None to leave the model to the CPU.

    With `--device auto` it gives None wherever `--device cuda` would be refused.
    """
    if isinstance(found, NoGpu):
        if found.present or settings.device == "cuda":
            decline_gpu(settings, found.reason)
        return None
    models = [spec] if draft is None else [spec, draft]
    lacking = lacks(abilities_of(settings, found), settings, models) + _lacks_on_gpu(settings, found, models)
    if lacking:
        decline_gpu(settings, f"the cuda back end lacks {' and '.join(lacking)}")
        return None
    try:
        plan = plan_memory(settings, spec, found.multiprocessors, found.free_bytes, draft, encoders, found)
    except StartupError as error:
        if settings.device == "cuda":
            raise
        decline_gpu(settings, f"of its memory plan: {str(error).removesuffix('.')}")
        return None
    needed = plan.parts_bytes + plan.budget.minimum_bytes
    if settings.device == "auto" and needed > found.free_bytes:
        free = format_size(found.free_bytes)
        decline_gpu(settings, f"the model needs {format_size(needed)} and the {found.name} has {free} free")
        return None
    return plan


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


def _lacks_on_gpu(settings: Settings, gpu: Gpu, models: list[ModelSpec]) -> list[str]:
    """What else the settings ask for that this GPU cannot give."""
    lacking = []
    if settings.kernels != "auto":
        lacking.append(f"the CPU's kernels (kernels is {settings.kernels})")
    if gpu.interpreted and any(model.resolve_precision(settings).dtype == "bfloat16" for model in models):
        lacking.append("bfloat16 under Triton's interpreter (set dtype to float16 or float32)")
    return lacking
