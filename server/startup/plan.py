"""Makes the plan that a worker would make, without one."""

from collections.abc import Callable

from config.errors import StartupError
from config.machine import default_threads
from config.settings import Settings
from engine.kernels.gpu import Gpu, NoGpu
from engine.startup.encoder_plan import EncoderPlan, plan_encoders
from engine.startup.placement import lacks, plan_on_gpu
from engine.startup.planning import MemoryPlan, abilities_of, plan_memory
from server.startup.encoders.encoder_set import EncoderSet
from server.startup.model_set import ModelSet


def foresee(
    settings: Settings, models: ModelSet | EncoderSet, free_bytes: int, probe: Callable[[Settings], Gpu | NoGpu]
) -> MemoryPlan | EncoderPlan:
    """`free_bytes` is the host's, and `probe` looks for a GPU."""
    if isinstance(models, EncoderSet):
        return plan_encoders(settings, models.specs, free_bytes)
    spec, others = models.target.spec, (models.draft, models.encoders.specs)
    plan = plan_on_gpu(settings, probe(settings), spec, *others)
    plan = plan or plan_memory(settings, spec, settings.threads or default_threads(), free_bytes, *others)
    if lacking := lacks(abilities_of(settings, plan.gpu), settings, models.decoders):
        backend = "reference" if settings.kernels == "reference" else "cpu"
        raise StartupError(f"The {backend} back end lacks {' and '.join(lacking)}.")
    return plan
