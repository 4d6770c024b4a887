"""A real model's description, and ways to plan it, for the tests that plan memory."""

from itertools import pairwise

from config.machine import FreeMemory
from engine.messages import Machine
from engine.models.layers.attention import Attention
from engine.models.layers.dense import DenseMlp
from engine.models.placement import Placement, StagePlacement
from engine.models.spec import Layer, ModelSpec
from engine.startup.device_choice import choose_plan, plan_on_cpu

MIB, GIB = 2**20, 2**30
SMOLLM2_135M = ModelSpec(
    family="llama",
    dtype="bfloat16",
    context=8192,
    vocab_size=49152,
    hidden_size=576,
    layers=(Layer(Attention(9, 3, 64), DenseMlp(1536)),) * 30,
    tied_head=True,
)


def plan_memory(settings, spec, lanes, free_bytes, gpu=None, cgroup_bytes=None):
    """The plan of the model on one device: this GPU, beside a host with no memory, or a host with so many threads."""
    if gpu:
        on_gpu = settings.model_copy(update={"device": "cuda"})
        return choose_plan(on_gpu, (gpu,), Machine(FreeMemory(0), 1), spec, None, ())
    return plan_on_cpu(settings, Machine(FreeMemory(free_bytes, cgroup_bytes), lanes), spec, None, ())


def cut_on_cpu(monkeypatch, *cuts):
    """Has every engine on the CPU from then on begin a further stage at each of these layers."""

    def place(planner):
        bounds = [0, *cuts, len(planner.spec.layers)]
        return Placement(tuple(StagePlacement(first, end, "cpu") for first, end in pairwise(bounds)))

    monkeypatch.setattr("engine.startup.device_choice.place_on_cpu", place)
