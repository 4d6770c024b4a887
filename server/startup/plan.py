"""Makes the plan that a worker would make, without one."""

from collections.abc import Callable

from config.errors import StartupError
from config.machine import FreeMemory, default_threads
from config.settings import Settings
from engine.kernels.gpu import Gpu, NoGpu
from engine.startup.device_choice import lacks, plan_on_gpu
from engine.startup.encoder_plan import EncoderPlan, plan_encoders
from engine.startup.planning import MemoryPlan, abilities_of, plan_memory
from server.startup.encoders.encoder_set import EncoderSet
from server.startup.model_set import ModelSet


def foresee(
    settings: Settings, models: ModelSet | EncoderSet, free: FreeMemory, probe: Callable[[Settings], Gpu | NoGpu]
) -> MemoryPlan | EncoderPlan:
    """`free` is the CPU's memory, and `probe` looks for a GPU."""
    if isinstance(models, EncoderSet):
        return plan_encoders(settings, models.specs, free.least)
    spec, others = models.target.spec, (models.draft, models.encoders.specs)
    plan = plan_on_gpu(settings, probe(settings), spec, *others)
    threads = settings.threads or default_threads()
    plan = plan or plan_memory(settings, spec, threads, free.host, *others, cgroup_bytes=free.cgroup)
    if lacking := lacks(abilities_of(settings, plan.gpu), settings, models.decoders):
        backend = "reference" if settings.kernels == "reference" else "cpu"
        raise StartupError(f"The {backend} back end lacks {' and '.join(lacking)}.")
    return plan
