"""Says what bounds a plan's memory, and what an operator can change to get more.

The causes are the keys of `DevicePlan.bounds`. With `--models` and on Ray, some come by `Settings.memory_bounds`.
"""

from config.sizes import format_size
from engine.startup.device_plan import DevicePlan
from engine.startup.placement_text import on_device
from engine.startup.planning import MemoryPlan

CAUSES = {
    "host": "the host's free memory",
    "cgroup": "the container's memory limit (cgroup)",
    "gpu": "the GPU's free memory",
    "gpu_memory_utilization": "--gpu-memory-utilization",
    "memory_limit": "--memory-limit",
    "model_memory_limit": "memory-limit in the model's table",
    "model_share": "the model's share among --models",
    "replica_share": "the replica's share of its Ray node",
    "kv_cache_budget": "--kv-cache-budget",
}


def context_cause(plan: MemoryPlan) -> str | None:
    """What shortens the context, if anything does."""
    if plan.max_model_len == plan.wanted_model_len:
        return None
    return plan.deciding.cause if plan.budget.directive == "auto" else "kv_cache_budget"


def steps_to_memory(plan: MemoryPlan, tokens: int) -> list[str]:
    """What to change so that every device holds a sequence of this length: a step for each bound that is too low."""
    too_low = [
        (device, cause)
        for device in plan.devices
        for cause, size in device.bounds.items()
        if size < device.memory_for(tokens)
    ]
    if not plan.share_is_elastic and any(cause == "model_share" for _, cause in too_low):
        # Such a share grows with the settings, unless a GPU has turned out to need more than was planned.
        too_low = [(device, cause) for device, cause in too_low if cause != "model_share"]
        if not too_low and plan.budget.directive == "auto":
            return [f'set kv-cache-budget = "{as_setting(plan.budget_for(tokens))}" in the model\'s table']
    return list(dict.fromkeys(_step(plan, device, cause, tokens) for device, cause in too_low))


def _step(plan: MemoryPlan, device: DevicePlan, cause: str, tokens: int) -> str:
    """How to raise one bound of a device. A setting holds for all devices, so it must suit the neediest."""
    more = format_size(device.memory_for(tokens) - device.bounds[cause])
    node = f" at {device.node}" if device.node else ""
    alike = [each for each in plan.devices if cause in each.bounds]
    most = max(each.memory_for(tokens) for each in alike)
    match cause:
        case "host":
            return f"give the host{node} {more} more memory, or free as much"
        case "cgroup":
            return f"give the container{node} {more} more memory"
        case "gpu":
            return f"free {more} more{on_device(plan, device) or ' on the GPU'}"
        case "gpu_memory_utilization":
            hundredths = max(
                -(-100 * each.memory_for(tokens) // each.gpu.total_bytes)
                for each in alike
                if each.gpu and each.gpu.total_bytes
            )
            return f"raise --gpu-memory-utilization to {min(100, hundredths) / 100:g}"
        case "model_share":
            return f"set max-model-len = {tokens} in the model's table, which keeps a share for it"
        case "replica_share":
            return f"give each replica {as_setting(most)}, with fewer replicas on a node or with --memory-limit"
        case _:
            return f"raise {CAUSES[cause]} to {as_setting(most)}"


def as_setting(size: int) -> str:
    """A size as a flag takes it, rounded up."""
    return f"{-(-size // 2**20)}MiB"
