"""Says what bounds a plan's memory, and what an operator can change to get more.

The causes are the keys of `MemoryPlan.bounds`. With `--models` and on Ray, some come by `Settings.within_memory`.
"""

from config.sizes import format_size
from engine.startup.encoder_plan import EncoderPlan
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


def memory_cause(plan: MemoryPlan | EncoderPlan) -> str:
    """The bound that decides the available memory. Of equal ones it is the first, from which the others followed."""
    return min(plan.bounds, key=plan.bounds.__getitem__)


def context_cause(plan: MemoryPlan) -> str | None:
    """What shortens the context, if anything does."""
    if plan.max_model_len == plan.wanted_model_len:
        return None
    return memory_cause(plan) if plan.budget.directive == "auto" else "kv_cache_budget"


def steps_to_memory(plan: MemoryPlan, tokens: int) -> list[str]:
    """What to change so that the memory holds a sequence of this length: a step for each bound that is too low."""
    needed = plan.memory_for(tokens)
    too_low = [cause for cause, size in plan.bounds.items() if size < needed]
    if "model_share" in too_low and not plan.share_is_elastic:
        # Such a share grows with the settings, unless a GPU has turned out to need more than was planned.
        too_low.remove("model_share")
        if not too_low and plan.budget.directive == "auto":
            return [f'set kv-cache-budget = "{as_setting(plan.budget_for(tokens))}" in the model\'s table']
    return [_step(plan, cause, needed, tokens) for cause in too_low]


def _step(plan: MemoryPlan, cause: str, needed: int, tokens: int) -> str:
    """How to raise one bound to the `needed` bytes."""
    more = format_size(needed - plan.bounds[cause])
    match cause:
        case "host":
            return f"give the host {more} more memory, or free as much"
        case "cgroup":
            return f"give the container {more} more memory"
        case "gpu":
            return f"free {more} more on the GPU"
        case "gpu_memory_utilization":
            assert plan.gpu and plan.gpu.total_bytes
            hundredths = min(100, -(-100 * needed // plan.gpu.total_bytes))
            return f"raise --gpu-memory-utilization to {hundredths / 100:g}"
        case "model_share":
            return f"set max-model-len = {tokens} in the model's table, which keeps a share for it"
        case "replica_share":
            return f"give each replica {as_setting(needed)}, with fewer replicas on a node or with --memory-limit"
        case _:
            return f"raise {CAUSES[cause]} to {as_setting(needed)}"


def as_setting(size: int) -> str:
    """A size as a flag takes it, rounded up."""
    return f"{-(-size // 2**20)}MiB"
