"""`octavo plan`: where the memory would go and what would fit, without loading any weights."""

import json
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from cache.layout import BLOCK_TOKENS, CompressedKind
from config.errors import StartupError
from config.machine import default_threads, free_memory
from config.settings import Settings
from config.sizes import format_size
from engine.models.generic.child import rehearse_start
from engine.models.stored_weights import describe_weights, warn_of_changes, weights_by_format
from engine.startup.placement import lacks, plan_on_gpu
from engine.startup.plan_log import log_warnings
from engine.startup.planning import MemoryPlan, abilities_of, plan_memory
from server.startup.gpu_probe import probe_gpu
from server.startup.model_set import ModelSet

_ESTIMATE = "This is an estimate. The server measures the GPU's memory after a profiling step, and may find less room."


def run_plan(settings: Settings, as_json: bool) -> int:
    """Prints the plan on standard output and logs its warnings. Raises StartupError where `serve` would."""
    models = ModelSet(settings, serving=False)
    models.rehearse()
    spec, threads = models.target.spec, settings.threads or default_threads()
    others = models.draft, models.embedding.spec if models.embedding else None
    plan = plan_on_gpu(settings, probe_gpu(settings), spec, *others)
    plan = plan or plan_memory(settings, spec, threads, free_memory(), *others)
    abilities, decoders = abilities_of(settings, plan.gpu), [spec] if models.draft is None else [spec, models.draft]
    if lacking := lacks(abilities, settings, decoders):
        backend = "reference" if settings.kernels == "reference" else "cpu"
        raise StartupError(f"The {backend} back end lacks {' and '.join(lacking)}.")
    keeps = abilities.keeps_quantized
    for model in decoders:
        rehearse_start(model, plan.max_model_len)
        warn_of_changes(model, model.resolve_precision(settings), keeps, draft=model is not spec)
    log_warnings(plan)
    if as_json:
        print(json.dumps(_report(settings, plan, threads) | {"formats": weights_by_format(spec)}, indent=2))
    else:
        console = Console(markup=False, emoji=False, highlight=False)
        place = plan.gpu.name if plan.gpu else _counted(threads, "thread")
        console.print(f"{settings.model} in {describe_weights(spec, plan.precision, keeps)} on {place}", soft_wrap=True)
        if plan.gpu:
            console.print(_ESTIMATE, soft_wrap=True)
        for table in _memory_table(plan), _cache_table(plan), _capacity_table(settings, plan):
            console.print()
            console.print(table)
    return 0


def _report(settings: Settings, plan: MemoryPlan, threads: int) -> dict[str, Any]:
    return plan.cache_fields() | {
        "model": settings.model,
        "dtype": plan.precision.dtype,
        "quantization": plan.precision.quantization,
        "kv_cache_dtype": plan.precision.cache_dtype,
        "threads": threads,
        "device": "cuda" if plan.gpu else "cpu",
        "estimate": plan.gpu is not None,
        "available_bytes": plan.available_bytes,
        "parts": {part.name: part.bytes for part in plan.parts},
        "groups": [
            {"kind": group.kind.name, "layers": len(group.layers), "padding_bytes": plan.layout.padding_bytes(group)}
            for group in plan.layout.groups
        ],
        "max_model_len": plan.max_model_len,
        "tokens": plan.tokens,
        "sequences": plan.sequences,
    }


def _memory_table(plan: MemoryPlan) -> Table:
    table = _table("Memory")
    sources = "the GPU's free memory" if plan.gpu else "host, cgroup"
    table.add_row("available", format_size(plan.available_bytes), f"the least of {sources} and memory-limit")
    for part in plan.parts:
        table.add_row(part.name, format_size(part.bytes))
    table.add_row("reserve", format_size(plan.reserve_bytes), "attention's workspace, paid from the budget")
    if plan.blocks is None:
        table.add_row("blocks", "unbounded", "the pool grows while memory is free")
    else:
        table.add_row("blocks", format_size(plan.blocks * plan.layout.block_bytes), _counted(plan.blocks, "block"))
    return table


def _cache_table(plan: MemoryPlan) -> Table:
    budget, layout = plan.budget, plan.layout
    table = _table("KV cache")
    if budget.budget_bytes is None:
        table.add_row("budget", "none")
    else:
        origin = "auto" if budget.directive == "auto" else "as set"
        table.add_row(
            "budget",
            format_size(budget.budget_bytes),
            origin + (", which is zero blocks" if budget.zero_blocks else ""),
        )
    more = ", or more as compressed rows" * any(isinstance(group.kind, CompressedKind) for group in layout.groups)
    table.add_row("block", format_size(layout.block_bytes), _counted(BLOCK_TOKENS, "token") + more)
    if layout.state_blocks:
        each = f"{_counted(layout.state_blocks, 'block')} for each sequence, and for each snapshot"
        table.add_row("state", format_size(layout.state_bytes), each)
    origin = "as set" if plan.slab.origin == "set" else "derived"
    table.add_row(
        "slab", format_size(plan.slab_blocks * layout.block_bytes), f"{_counted(plan.slab_blocks, 'block')}, {origin}"
    )
    for group in layout.groups:
        unused = layout.padding_bytes(group)
        padding = f"{format_size(unused)} of padding in a block" if unused else "no padding"
        table.add_row("layer group", _counted(len(group.layers), "layer"), f"{group.kind.name}, {padding}")
    return table


def _capacity_table(settings: Settings, plan: MemoryPlan) -> Table:
    table = _table("What fits")
    capped = plan.max_model_len < plan.wanted_model_len
    table.add_row(
        "context", f"{plan.max_model_len:,}", f"tokens, capped from {plan.wanted_model_len:,}" if capped else "tokens"
    )
    together = "in all sequences together" + ", or fewer in short ones" * bool(plan.tokens and plan.layout.state_blocks)
    table.add_row("tokens", f"{plan.tokens:,}" if plan.tokens else "unbounded", together)
    at_once = settings.max_num_seqs
    if plan.blocks is not None:
        at_once = min(at_once, plan.blocks // plan.layout.least_blocks)
    table.add_row(
        "sequences",
        f"{plan.sequences:,}" if plan.sequences else "unbounded",
        f"at full context; at most {at_once} run{'s' * (at_once == 1)} at once",
    )
    return table


def _table(title: str) -> Table:
    columns = Column(title, min_width=11), Column(justify="right", min_width=10), Column(style="dim")
    return Table(*columns, box=None, pad_edge=False)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
