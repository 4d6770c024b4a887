"""A published shape in Q4_K that does not lie on one GPU alone: its start, and its speed.

python -m benchmarks.gpu.placements {cpu-experts,cpu-layers,two-stages} [--check] [--tiny]
"""

import argparse
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

from msgspec.structs import replace

from benchmarks.gpu import models
from benchmarks.gpu.cases import Cases, run_cases
from benchmarks.gpu.loads import Lengths, Loads
from benchmarks.gpu.models import Started
from benchmarks.gpu.results import record
from benchmarks.gpu.shapes import FEW_LAYERS, published_spec
from benchmarks.gpu.timing import open_card
from benchmarks.random_checkpoint import STORED_FORMATS, stored_as
from config.machine import measure_memory
from config.settings import Settings
from engine.kernels.cuda.card import Card
from engine.messages import Machine
from engine.models.placement import Placement, StagePlacement
from engine.models.spec import ModelSpec
from engine.startup.planning import Planner

SHAPES = {"cpu-experts": "qwen3-30b-a3b", "cpu-layers": "qwen3.5-9b", "two-stages": "qwen3.5-9b"}
_FORMATS = STORED_FORMATS["q4_k"]
# What a CPU gets through in seconds, and what fits a cache with room for only one sequence of the full context.
_LENGTHS = Lengths(users=8, question=32, reply=16, prompt=1024, rounds=2)
_CASE_SECONDS = 20


@contextmanager
def smaller_card(card: Card, spec: ModelSpec, settings: Settings, cpu_layers: int) -> Iterator[None]:
    """Has the worker find only this card, and only so much of it free that its plan leaves some layers to the CPU."""
    gpu = card.describe()
    layers = len(spec.layers)
    stages = StagePlacement(0, cpu_layers, "cpu"), StagePlacement(cpu_layers, layers, "cuda", gpu=card.index)
    planner = Planner(settings, Machine(measure_memory(), 1, (replace(gpu, free_bytes=1 << 40),)), spec)
    needed = planner.plan(Placement(stages)).device_of(1).memory_for(planner.asked_tokens)
    free_bytes = Card.free_bytes

    def less_free(card: Card) -> int:
        return needed if card.interpreted else max(0, free_bytes(card) - (gpu.free_bytes - needed))

    with (
        patch.object(Card, "free_bytes", less_free),
        patch("engine.startup.building.find_cards", lambda **_: [card]),
    ):
        yield


def start(kind: str, check: bool, tiny: bool) -> Started:
    """Starts an engine with a third of the experts or a quarter of the layers on the CPU, or in two like stages.

    The two stages get a card each where there are two, and otherwise share one.
    """
    card = open_card(tiny)
    shape = SHAPES[kind]
    depth = FEW_LAYERS if check or tiny else models.fitting_layers(shape, _FORMATS, card.free_bytes())
    spec = published_spec(shape, depth, tiny)
    layers = len(spec.layers)
    settings: dict[str, Any] = {}
    if kind == "cpu-experts":
        settings["cpu_experts"] = max(1, layers // 3)
    if kind == "two-stages":
        settings["pipeline_layers"] = (layers // 2, layers - layers // 2)
    planned = Settings(device="cuda", speculative="ngram", **models.usual_settings(tiny))
    smaller = smaller_card(card, stored_as(spec, _FORMATS), planned, max(1, layers // 4))
    with smaller if kind == "cpu-layers" else nullcontext():
        started = models.start_spec(shape, spec, _FORMATS, check, tiny, _LENGTHS, speculative="ngram", **settings)
    placed = {name: started.announced[name] for name in ("cpu_layers", "cpu_expert_layers")}
    stages = len(started.loads.engine.plan.placement.stages)
    if kind != "cpu-experts" and stages < 2:
        raise RuntimeError("the whole model lies on one GPU")
    record("placement", stages=stages, gpus=len(started.announced["gpus"]), **placed)
    return started


def cases(check: bool) -> Cases[Started]:
    if check:
        return models.cases(mtp=False, check=True)
    return {
        "one user": models.timed(partial(Loads.throughput, users=1)),
        f"{_LENGTHS.users} users": models.timed(Loads.throughput),
        "a prompt": models.timed(Loads.prompt_rate),
        "after the loads": models.after_the_loads,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=SHAPES)
    parser.add_argument("--check", action="store_true", help="starts a few layers, with the self-check; times nothing")
    parser.add_argument("--tiny", action="store_true", help="a toy shape, which Triton's interpreter can run")
    args = parser.parse_args()
    case_seconds = math.inf if args.check or args.tiny else _CASE_SECONDS
    prepare = partial(start, args.kind, check=args.check, tiny=args.tiny)
    sys.exit(0 if run_cases(prepare, cases(args.check), case_seconds) else 1)


if __name__ == "__main__":
    main()
