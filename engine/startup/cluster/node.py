"""What the worker and each actor do on their own node: describe it, and build one stage there."""

import torch
from msgspec.structs import replace

from config.machine import default_threads, measure_memory
from config.settings import Settings
from config.version import __version__
from engine.kernels.cuda.card import describe_cards, find_cards
from engine.kernels.gpu import Gpu, NoGpu
from engine.messages import GeneratorModel, Machine, Node
from engine.models.encoder_spec import EncoderSpec
from engine.startup.block_identity import source_digest
from engine.startup.cluster.shares import Resources
from engine.startup.components import StageParts
from engine.startup.cpu import build_stage_on_cpu
from engine.startup.device_choice import decline_gpu
from engine.startup.planning import MemoryPlan


def octavo_version() -> str:
    """The version with the start of its source's digest, since two checkouts of one version can differ."""
    return f"{__version__} (source {source_digest()[:12]})"


def describe_node(settings: Settings, share: Resources, gpu_number: int) -> Node:
    """The figures that a stage with this share is planned by. `gpu_number` tells its GPU from the node's others."""
    gpu = _reserved_gpu(settings, gpu_number) if share.gpus else None
    kernels = _cpu_kernels(settings)
    if gpu:
        kernels = f"{gpu.name} and {kernels}"
    return Node(
        name=share.name,
        memory=measure_memory(),
        threads=share.cores if settings.threads else min(share.cores, default_threads()),  # Ray counts hyperthreads
        gpu=gpu,
        kernels=f"{kernels} with torch {torch.__version__}",
    )


def build_on_node(
    settings: Settings,
    generator: GeneratorModel,
    encoders: tuple[EncoderSpec, ...],
    machine: Machine,
    plan: MemoryPlan,
    stage: int,
) -> StageParts:
    """Builds one stage of the plan in a process that has no other, and that sees only the stage's GPU."""
    own = plan.placement.stages[stage]
    torch.set_num_threads(own.threads)
    if own.device == "cpu":
        return build_stage_on_cpu(settings, generator, encoders, machine, plan, stage)
    from engine.startup.gpu import build_stage_on_gpu  # imports Triton

    cards = find_cards(may_interpret=settings.device == "cuda")
    assert not isinstance(cards, NoGpu), "it has been described"
    return build_stage_on_gpu(settings, generator, encoders, plan, stage, cards[0])


def _cpu_kernels(settings: Settings) -> str:
    """The kernels that a stage would choose here. If they cannot run, building it says so."""
    if settings.kernels != "auto":
        return f"{settings.kernels} kernels"
    try:
        import engine.kernels.cpu._native as native
    except ImportError:
        return "reference kernels"
    return f"{native.instruction_sets()[0]} kernels"


def _reserved_gpu(settings: Settings, number: int) -> Gpu | None:
    cards = find_cards(may_interpret=settings.device == "cuda")
    found = cards if isinstance(cards, NoGpu) else describe_cards(cards[:1])
    if isinstance(found, NoGpu):
        decline_gpu(settings, found.reason)
        return None
    return replace(found[0], index=number)
