"""`octavo plan --models`: each model's share of the memory, and whether all fit at once."""

import json
from collections.abc import Iterator
from typing import Any

import structlog
from rich.console import Console
from rich.table import Column, Table

from config.errors import StartupError
from config.settings import Settings
from config.sizes import format_size
from engine.startup.device_plan import device_name
from engine.startup.plan_log import log_warnings
from engine.startup.planning import MemoryPlan
from server.registry.planner import ModelPlanner, PlannedModel


def run_plan_of_models(settings: Settings, tables: dict[str, Settings], as_json: bool) -> int:
    """Prints the plan of the models that can be served, and then raises StartupError if any cannot."""
    planner = ModelPlanner(settings, tables, rehearse=True)
    for name, model in planner.models.items():
        if isinstance(model.plan, MemoryPlan):
            with structlog.contextvars.bound_contextvars(model_name=name):
                log_warnings(model.plan)
    models = {name: _report(model) for name, model in planner.models.items()}
    devices = {
        _shown(device): {
            "available_bytes": available,
            "shares_bytes": sum(model.shares.get(device, 0) for model in planner.models.values()),
        }
        for device, available in planner.available.items()
    }
    if as_json:
        print(json.dumps({"devices": devices, "models": models, "failures": planner.failures}, indent=2))
    elif models:
        _print(devices, planner.models)
    if planner.failures:
        raise StartupError(" ".join(f"[{name}] cannot be served. {why}" for name, why in planner.failures.items()))
    return 0


def _shown(device: str) -> str:
    """A device's name here, where the first GPU is plain `cuda`."""
    return "cuda" if device == "cuda:0" else device


def _report(model: PlannedModel) -> dict[str, Any]:
    """One model's plan as `--json` prints it."""
    own = {
        "model": model.settings.model,
        "device": "cuda" if model.plan.gpu else "cpu",
        "share_bytes": model.share,
        "shares": {_shown(device): share for device, share in model.shares.items()},
    }
    return own | model.plan.cache_fields() | model.plan.memory_fields() | {"max_model_len": model.plan.max_model_len}


def _rows(model: PlannedModel) -> Iterator[list[str]]:
    """Yields, for each of the model's devices, its name and the model's share, weights, other parts and cache there."""
    plan = model.plan
    if isinstance(plan, MemoryPlan):
        uses = [(each.name, each.fields()["parts"], each.budget.budget_bytes or 0) for each in plan.devices]
    else:
        uses = [(device_name(plan.gpu), plan.parts, 0)]
    for device, parts, budget_bytes in uses:
        weights = sum(size for part, size in parts.items() if part.endswith("weights"))
        sizes = map(format_size, (model.shares.get(device, model.share), weights, sum(parts.values()) - weights))
        cache = "unbounded" if plan.cache_fields()["blocks"] is None else format_size(budget_bytes)
        yield [_shown(device), *sizes, cache]


def _print(devices: dict[str, dict[str, int]], models: dict[str, PlannedModel]) -> None:
    """Prints a table of the models, and for each device whether they fit at once."""
    figures = (Column(title, justify="right") for title in ("share", "weights", "the rest", "KV cache", "context"))
    table = Table(Column("Model", overflow="fold"), "device", *figures, box=None, pad_edge=False)
    for name, model in models.items():
        first, *further = _rows(model)
        table.add_row(name, *first, f"{model.plan.max_model_len:,}")
        for row in further:
            table.add_row("", *row)
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(table)
    console.print()
    for device, memory in devices.items():
        available = memory["available_bytes"]
        shares = memory["shares_bytes"]
        outcome = "so all fit at once" if shares <= available else "so idle models are unloaded to make room"
        line = (
            f"On {device}, the shares come to {format_size(shares)} of {format_size(available)} available, {outcome}."
        )
        console.print(line, soft_wrap=True)
