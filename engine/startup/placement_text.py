"""Words a plan's placement, for the log and for `octavo plan`."""

from engine.models.placement import StagePlacement
from engine.startup.device_plan import DevicePlan
from engine.startup.planning import MemoryPlan


def describe_placement(plan: MemoryPlan) -> str:
    """Where each part of the model runs and why, in a few sentences."""
    parts = []
    for place, stage in enumerate(plan.placement.stages):
        part = f"{describe_layers(stage)} on {describe_device(plan.device_of(place))}"
        if detail := describe_stage(stage):
            part += f", {detail}"
        parts.append(part)
    text = f"The model runs with {'; '.join(parts)}."
    return f"{text} That is because {plan.reason}." if plan.reason else text


def describe_layers(stage: StagePlacement) -> str:
    """A stage's layers, as in layers 0-15."""
    return f"layer {stage.first}" if len(stage.layers) == 1 else f"layers {stage.first}-{stage.end - 1}"


def describe_stage(stage: StagePlacement) -> str:
    """What a stage has of the CPU: its threads, or on a GPU the experts that stay behind. It can be empty."""
    if stage.device == "cpu":
        return "with 1 thread" if stage.threads == 1 else f"with {stage.threads} threads"
    count = len(stage.cpu_experts)
    if count == 0:
        return ""
    return f"with the experts of {count} {'layer' if count == 1 else 'layers'} on the CPU"


def describe_device(device: DevicePlan) -> str:
    """A device's name, and a GPU's model after it."""
    return f"{device.name} ({device.gpu.name})" if device.gpu else device.name


def on_device(plan: MemoryPlan, device: DevicePlan) -> str:
    """The words that tell in a message which device it is about. With only one, there are none."""
    return f" on {describe_device(device)}" if len(plan.devices) > 1 else ""
