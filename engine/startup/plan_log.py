"""Words what the log says of a memory plan: its placement, the cache's size, and any warnings."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import structlog

from cache.layout import BLOCK_TOKENS
from config.settings import accepted, variable
from config.sizes import format_size
from engine.startup.device_plan import DevicePlan
from engine.startup.expert_streaming import ExpertStreaming
from engine.startup.memory_advice import CAUSES, as_setting, context_cause, steps_to_memory
from engine.startup.placement_text import describe_placement, on_device
from engine.startup.planning import USEFUL_TOKENS, MemoryPlan


@dataclass(frozen=True)
class Notice:
    """A warning, as it is logged."""

    event: str
    message: str
    fields: dict[str, Any]

    def as_event(self) -> dict[str, Any]:
        return {"event": self.event, "message": self.message, **self.fields}


def log_plan(plan: MemoryPlan) -> None:
    """Logs the placement of a plan that is spread, its warnings, and then the kv_cache_ready event."""
    fields = plan.cache_fields()
    if placement := fields.pop("placement", None):
        structlog.get_logger().info("placement", message=describe_placement(plan), **placement)
    log_warnings(plan)
    size = "is unbounded"
    if plan.blocks is not None:
        size = f"holds up to {plan.blocks} blocks ({format_size(plan.blocks * plan.layout.block_bytes)})"
    message = f"The KV cache {size}, committed in slabs of {plan.slab_blocks} blocks of {BLOCK_TOKENS} tokens."
    if state := plan.layout.state_blocks:
        message += f" Each sequence's recurrent state takes {state} blocks ({format_size(plan.layout.state_bytes)})."
    if plan.blocks is not None and sum(bool(device.stages) for device in plan.devices) > 1:
        message += f" That is on all devices together, of which {plan.deciding.name} has room for the fewest."
    structlog.get_logger().info("kv_cache_ready", message=message, **fields)


def log_warnings(plan: MemoryPlan) -> None:
    for notice in plan_warnings(plan):
        structlog.get_logger().warning(notice.event, message=notice.message, **notice.fields)


def plan_warnings(plan: MemoryPlan) -> Iterator[Notice]:
    """The warnings that a plan calls for, which the worker logs and `octavo plan` prints."""
    budget = plan.budget
    yield from (_experts_on_disk(plan, device, device.streaming) for device in plan.devices if device.streaming)
    if budget.zero_blocks:
        yield _no_room(plan) if budget.directive == "auto" else _budget_too_small(plan)
    elif budget.directive == "bytes":
        yield from filter(None, (_exceeds_memory(plan, device) for device in plan.devices))
    if cause := context_cause(plan):
        yield _context_capped(plan, cause)
    if plan.slab.origin == "malformed":
        name = variable("paged_slab_blocks")
        yield Notice(
            "setting_ignored",
            f"Ignoring {name}={plan.slab_setting!r}, which is not {accepted('paged_slab_blocks')}; "
            f"using the derived size of {plan.slab_blocks} blocks.",
            {"setting": name, "value": plan.slab_setting, "using": plan.slab_blocks},
        )
    asked = plan.cpu_experts_setting
    if asked not in ("auto", "none", 0) and not any(stage.cpu_experts for stage in plan.placement.stages):
        why = "no layer with such experts runs on a GPU" if plan.gpu else "the whole model runs on the CPU"
        fields = {"setting": variable("cpu_experts"), "value": asked, "using": "none"}
        yield Notice("setting_ignored", f"Ignoring cpu-experts {asked}, since {why}.", fields)


def _experts_on_disk(plan: MemoryPlan, device: DevicePlan, streaming: ExpertStreaming) -> Notice:
    """The warning that a host reads experts from their files, with what the disk will cost."""
    return Notice(
        "experts_on_disk",
        f"The model's experts take {format_size(streaming.all_bytes)}, and {CAUSES[device.cause]} allows "
        f"{format_size(device.available_bytes)} in all{on_device(plan, device)}. "
        + streaming.describe(plan.step_tokens),
        {
            "device": device.name,
            "cause": device.cause,
            "expert_bytes": streaming.all_bytes,
            "kept_bytes": streaming.kept_bytes,
            "kept_experts": streaming.kept,
            "token_read_bytes": streaming.token_read_bytes,
            "step_read_bytes": streaming.step_read_bytes,
        },
    )


def _exceeds_memory(plan: MemoryPlan, device: DevicePlan) -> Notice | None:
    """The warning that a budget in bytes would take a device past its available memory, if it would."""
    budget_bytes = plan.budget.budget_bytes
    assert budget_bytes is not None and plan.blocks is not None
    room = max(0, device.room_bytes)
    within = f"within {CAUSES[device.cause]}{on_device(plan, device)}"
    # Only the deciding device spends all of the budget.
    spent = budget_bytes if device is plan.deciding else device.reserve_bytes + plan.blocks * device.block_bytes
    if spent <= device.room_bytes:
        return None
    if device.stages:
        message = (
            f"The KV cache budget of {format_size(budget_bytes)} is more than the {format_size(room)} that the model "
            f"leaves available {within}. It is used as given, so the server may run out of memory as the cache fills."
        )
    else:
        message = (
            f"The model needs {format_size(device.parts_bytes)} for its experts, and only "
            f"{format_size(device.available_bytes)} is available {within}, so the server may run out of memory."
        )
    fields = {"budget_bytes": budget_bytes, "room_bytes": room, "device": device.name}
    return Notice("kv_budget_exceeds_memory", message, fields)


def _context_capped(plan: MemoryPlan, cause: str) -> Notice:
    """The warning that the cache holds less than the wanted context, with what to change."""
    wanted = plan.wanted_model_len
    needed_budget = plan.budget_for(wanted)
    steps = steps_to_memory(plan, wanted)
    if cause == "kv_cache_budget":
        assert plan.budget.budget_bytes is not None
        reason = f"{CAUSES[cause]} is {format_size(plan.budget.budget_bytes)}"
        steps.insert(0, f"raise --kv-cache-budget to {as_setting(needed_budget)}")
    else:
        reason = f"{CAUSES[cause]} allows {format_size(plan.available_bytes)} in all{on_device(plan, plan.deciding)}"
        if (streaming := plan.deciding.streaming) and streaming.spare_bytes:
            steps = [f"set --max-model-len {wanted}, which keeps fewer experts in memory"]
            more = plan.deciding.memory_with(needed_budget - streaming.spare_bytes) - plan.available_bytes
            if more > 0:
                steps.append(f"provide {format_size(more)} more memory")
    limit = "the KV cache can hold" if plan.blocks else "the KV cache was expected to hold when the model was loaded"
    message = (
        f"The context is capped at {plan.max_model_len:,} tokens, the most that {limit}, because "
        f"{reason}. For a context of {wanted:,} tokens, {', and '.join(steps)}."
    )
    has_share = "model_share" in plan.deciding.bounds
    if plan.gpu and plan.share_is_elastic and not has_share:
        message += " A longer --max-model-len makes room by moving weights to other GPUs or to the CPU, if it can."
    if plan.precision.cache_dtype != "int8":
        message += " With --kv-cache-dtype int8, keys and values take less room."
    message += f" To accept the shorter context, set --max-model-len {plan.max_model_len}."
    if has_share:
        message += " A setting for this model alone goes in its table."
    fields = {
        "requested": wanted,
        "max_model_len": plan.max_model_len,
        "cause": cause,
        "needed_budget_bytes": needed_budget,
        "needed_memory_bytes": plan.memory_for(wanted),
        "device": plan.deciding.name,
    }
    return Notice("max_model_len_capped", message, fields)


def _budget_too_small(plan: MemoryPlan) -> Notice:
    """The warning that a budget in bytes gives zero blocks."""
    budget = plan.budget
    tokens = min(USEFUL_TOKENS, plan.wanted_model_len)
    device = plan.deciding
    state_bytes = device.layout.state_bytes
    state = f", whose recurrent state takes {format_size(state_bytes)}" if state_bytes else ""
    return Notice(
        "kv_budget_zero_blocks",
        f"The KV cache budget gives zero blocks{on_device(plan, device)}: {budget.budget_bytes} bytes were requested, "
        f"{budget.reserve_bytes} are reserved for attention's workspace, and the minimum usable budget is "
        f"{budget.minimum_bytes}. "
        f"The cache is unbounded instead. That minimum holds only one short sequence{state}. "
        f"Raise --kv-cache-budget to {as_setting(plan.budget_for(tokens))} or more for a context of {tokens:,} tokens, "
        "or set it to auto.",
        {
            "directive": budget.directive,
            "budget_bytes": budget.budget_bytes,
            "reserve_bytes": budget.reserve_bytes,
            "minimum_budget_bytes": budget.minimum_bytes,
            "state_bytes": state_bytes,
            "device": device.name,
        },
    )


def _no_room(plan: MemoryPlan) -> Notice:
    """The warning that `auto` gives zero blocks. It is about the device that lacks most."""
    device = min(plan.devices, key=lambda device: device.available_bytes - device.least_bytes)
    parts = ", ".join(f"{part.name} {format_size(part.bytes)}" for part in device.parts)
    state_bytes = device.layout.state_bytes
    state = f"Even one sequence needs {format_size(state_bytes)} more for its recurrent state. " if state_bytes else ""
    lacks = "leaves no room for a KV cache" if device.stages else "has no room for its experts"
    return Notice(
        "kv_budget_zero_blocks",
        f"The model {lacks}{on_device(plan, device)}: it needs {format_size(device.parts_bytes)} ({parts}) and "
        f"{format_size(device.available_bytes)} of memory is available. {state}The cache is unbounded instead. "
        + _advice_for_room(plan),
        {
            "directive": plan.budget.directive,
            "cause": device.cause,
            "model_bytes": device.parts_bytes,
            "available_bytes": device.available_bytes,
            "state_bytes": state_bytes,
            "device": device.name,
        },
    )


def _advice_for_room(plan: MemoryPlan) -> str:
    """What to change so that a useful context fits: more memory, or a quantization."""
    tokens = min(USEFUL_TOKENS, plan.wanted_model_len)
    advice = f"For a context of {tokens:,} tokens, {', and '.join(steps_to_memory(plan, tokens))}."
    if len(plan.devices) > 1:
        return advice  # smaller weights would be placed otherwise
    room = plan.deciding.room_bytes
    reached: dict[str, int] = {}  # the context that each quantization would leave room for
    for name, saved in plan.savings.items():
        if room + saved >= plan.budget.minimum_bytes:
            blocks = (room + saved - plan.reserve_bytes) // plan.layout.block_bytes
            reached[name] = plan.layout.longest_sequence(blocks, plan.wanted_model_len)
    if reached:
        name = max(reached, key=lambda name: min(reached[name], tokens))  # of equals, the one that loses least
        advice += f" Or set --quantization {name}, which leaves room for {reached[name]:,} tokens."
    return advice
