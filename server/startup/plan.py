"""Makes the memory plan that a worker would make, without starting one."""

from collections.abc import Callable
from pathlib import Path

from config.errors import StartupError
from config.machine import FreeMemory, default_threads, measure_memory
from config.settings import Settings
from engine.kernels.gpu import NoGpu, survey_gpus
from engine.messages import Machine
from engine.models.parameter_count import weight_bytes
from engine.startup.device_choice import (
    FoundGpus,
    check_devices,
    choose_encoder_plan,
    choose_plan,
    choosing_quietly,
    lacks,
)
from engine.startup.encoder_plan import EncoderPlan
from engine.startup.placement import check_stages
from engine.startup.planning import MemoryPlan, abilities_of
from engine.startup.weight_caching import check_weight_cache
from server.startup.encoders.encoder_set import EncoderSet
from server.startup.model_set import ModelSet
from server.startup.ray_nodes import find_nodes

_DRIVERS = (Path("/dev/nvidiactl"), Path("/dev/dxg"))  # the second is WSL's


def predict_plan(
    settings: Settings, models: ModelSet | EncoderSet, free: FreeMemory, probe: Callable[[Settings], FoundGpus]
) -> MemoryPlan | EncoderPlan:
    """Plans the models on the device that a worker would choose.

    `free` is the CPU's memory, and `probe` looks for a GPU.
    """
    machine = Machine(free, settings.threads or default_threads())
    if isinstance(models, EncoderSet):
        return choose_encoder_plan(settings, probe(settings), machine, models.specs)
    found: FoundGpus
    if settings.ray_address:
        check_stages(settings, models.target.spec)
        machine = Machine.of_nodes(find_nodes(settings))
        found = NoGpu("those of the nodes count", present=False)
    else:
        found = probe(settings)
    plan = choose_plan(settings, found, machine, models.target.spec, models.draft, models.encoders.specs)
    if lacking := lacks(abilities_of(settings, plan.gpu), settings, models.decoders):
        backend = "reference" if settings.kernels == "reference" else "cpu"
        raise StartupError(f"The {backend} back end lacks {' and '.join(lacking)}.")
    return plan


def check_machine(settings: Settings, models: ModelSet) -> None:
    """Raises what a worker would for want of nodes, GPUs, cores or a weight cache. It warns of nothing."""
    spec = models.target.spec
    check_stages(settings, spec)
    if settings.ray_address:
        find_nodes(settings)
        return
    free = measure_memory()
    has_stages = (settings.stage_count or 1) > 1
    can_map = settings.weight_cache != "off" and spec.generic is None
    may_need_cache = can_map and (has_stages or weight_bytes(spec, spec.resolve_precision(settings)) > free.least)
    if not (may_need_cache or has_stages or settings.device == "cuda"):
        return  # looking for GPUs takes seconds
    found = probe_gpu(settings)
    machine = Machine(free, settings.threads or default_threads())
    check_devices(settings, found, machine.threads, spec, models.draft)
    if may_need_cache:
        with choosing_quietly():
            plan = choose_plan(settings, found, machine, spec, models.draft, models.encoders.specs)
        check_weight_cache(settings, plan, spec, free.least, models.downloads)


def probe_gpu(settings: Settings) -> FoundGpus:
    """Asks a child process about the GPU, since the front end keeps torch out."""
    if settings.device == "cpu" or (settings.device == "auto" and not any(path.exists() for path in _DRIVERS)):
        return NoGpu("it was not looked for", present=False)  # importing torch takes seconds
    return survey_gpus(settings.device)
