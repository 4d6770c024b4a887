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
    """None leaves the model to the CPU, which is what `auto` does wherever `cuda` is refused."""
    if isinstance(found, NoGpu):
        if found.present or settings.device == "cuda":
            decline(settings, found.reason)
        return None
    models = [spec] if draft is None else [spec, draft]
    if lacking := lacks(abilities_of(settings, found), settings, models) + _lacks_on_gpu(settings, found, models):
        decline(settings, f"the cuda back end lacks {' and '.join(lacking)}")
        return None
    try:
        plan = plan_memory(settings, spec, found.multiprocessors, found.free_bytes, draft, encoders, found)
    except StartupError as error:
        if settings.device == "cuda":
            raise
        decline(settings, f"of its memory plan: {str(error).removesuffix('.')}")
        return None
    if settings.device == "auto" and plan.parts_bytes + plan.budget.minimum_bytes > found.free_bytes:
        needed = format_size(plan.parts_bytes + plan.budget.minimum_bytes)
        decline(settings, f"the model needs {needed} and the {found.name} has {format_size(found.free_bytes)} free")
        return None
    return plan


def decline(settings: Settings, reason: str) -> None:
    if settings.device == "cuda":
        raise StartupError(f"device is cuda, but {reason}.")
    warn_of_cpu(reason)


def warn_of_cpu(reason: str) -> None:
    message = f"Running on the CPU and not on the GPU, because {reason}."
    structlog.get_logger().warning("slower_path", message=message, path="cpu")


def lacks(abilities: Abilities, settings: Settings, models: list[ModelSpec]) -> list[str]:
    """What the settings and the models need, and a back end does not declare."""
    needed = {label: m.family for m in models for kind in m.kinds for label in kind.labels}
    lacking = [f"{label}, which {family} has" for label, family in needed.items() if label not in abilities.kinds]
    lacking += [ADAPTERS] * (any(m.adapters for m in models) and ADAPTERS not in abilities.kinds)
    quantized = f"quantizing as it loads (quantization is {settings.quantization})"
    return [quantized] * bool(settings.quantization and not abilities.quantizes) + lacking


def _lacks_on_gpu(settings: Settings, gpu: Gpu, models: list[ModelSpec]) -> list[str]:
    bfloat16 = any(model.resolve_precision(settings).dtype == "bfloat16" for model in models)
    features = {
        f"the CPU's kernels (kernels is {settings.kernels})": settings.kernels != "auto",
        "bfloat16 under Triton's interpreter (set dtype to float16 or float32)": gpu.interpreted and bfloat16,
    }
    return [name for name, wanted in features.items() if wanted]
