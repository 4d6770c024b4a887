"""Makes the memory plan that a worker would make, without starting one."""

from collections.abc import Callable
from pathlib import Path

from config.errors import StartupError
from config.machine import FreeMemory, default_threads
from config.settings import Settings
from engine.kernels.gpu import NoGpu, survey_gpus
from engine.messages import Machine
from engine.startup.device_choice import FoundGpus, check_devices, choose_encoder_plan, choose_plan, lacks
from engine.startup.encoder_plan import EncoderPlan
from engine.startup.placement import check_stages
from engine.startup.planning import MemoryPlan, abilities_of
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
    """Raises what a worker would for want of the nodes, the GPUs or the cores that the settings ask for."""
    check_stages(settings, models.target.spec)
    if settings.ray_address:
        find_nodes(settings)
    elif settings.device == "cuda" or (settings.stage_count or 1) > 1:
        threads = settings.threads or default_threads()
        check_devices(settings, probe_gpu(settings), threads, models.target.spec, models.draft)


def probe_gpu(settings: Settings) -> FoundGpus:
    """Asks a child process about the GPU, since the front end keeps torch out."""
    if settings.device == "cpu" or (settings.device == "auto" and not any(path.exists() for path in _DRIVERS)):
        return NoGpu("it was not looked for", present=False)  # importing torch takes seconds
    return survey_gpus(settings.device)
