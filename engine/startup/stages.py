"""Builds the stages after the first, wherever their links lead, and joins all of them into an executor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from config.errors import StartupError, first_line
from config.settings import Settings
from engine.execution.executor import Executor
from engine.execution.later_stages import LaterStages
from engine.execution.orders import Failed, Load, StageLink, decode, encode
from engine.execution.pipeline import Pipeline
from engine.execution.stage import EarlyStage, LastStage, Stage
from engine.execution.stage_server import StageServer
from engine.execution.thread_link import ThreadLink
from engine.messages import GeneratorModel, Machine
from engine.models.layers.experts import Experts
from engine.models.spec import ModelSpec
from engine.startup.cpu import build_stage_on_cpu
from engine.startup.planning import MemoryPlan

_FREE_ROWS = {"cpu": 12, "cuda": 256}  # of a dense model


@dataclass(frozen=True, kw_only=True)
class StageStart:
    """All that a later stage is built from."""

    settings: dict[str, Any]  # Settings.to_wire()
    generator: GeneratorModel
    machine: Machine
    plan: MemoryPlan
    stage: int


def build_stage(start: StageStart) -> Stage:
    """Builds one later stage, in the thread that is to run it. It is what a `StageServer` is made with."""
    settings = Settings.from_wire(start.settings)
    return build_stage_on_cpu(settings, start.generator, (), start.machine, start.plan, start.stage).stage


def _thread_links(plan: MemoryPlan) -> list[StageLink]:
    """A link to a new server for each stage after the first."""
    return [ThreadLink(StageServer(build_stage)) for _ in plan.placement.stages[1:]]


def free_rows(spec: ModelSpec, plan: MemoryPlan) -> int:
    """About how many rows take as long as reading the weights. Each expert gets only its share of them."""
    routings = [layer.mlp.routing for layer in spec.layers if isinstance(layer.mlp, Experts)]
    sparsity = max((routing.experts // routing.chosen for routing in routings), default=1)
    return sparsity * min(_FREE_ROWS[stage.device] for stage in plan.placement.stages)


class LoadingStages:
    """The stages after the first, which load their weights while the worker loads those of the first."""

    def __init__(
        self,
        settings: Settings,
        generator: GeneratorModel,
        machine: Machine,
        plan: MemoryPlan,
        links: Sequence[StageLink] = (),
    ) -> None:
        """Without `links`, each stage gets a thread of this process."""
        self._settings = settings
        self._generator = generator
        self._plan = plan
        self._links = links or _thread_links(plan)
        self._answers = []
        for stage, link in enumerate(self._links, start=1):
            start = StageStart(
                settings=settings.to_wire(),
                generator=replace(generator, vocabulary=None),  # grammars stay in the worker
                machine=machine,
                plan=plan,
                stage=stage,
            )
            self._answers.append(link.send(encode(Load(stage, start))))

    def join(self, first: Stage) -> Executor:
        """Waits for them, and returns the executor of all stages. Raises StartupError if one cannot be loaded."""
        if isinstance(first, LastStage):
            return first
        assert isinstance(first, EarlyStage)
        for stage, (link, answer) in enumerate(zip(self._links, self._answers, strict=True), start=1):
            try:
                outcome = decode(answer.result())
            except Exception as error:
                raise StartupError(
                    f"Stage {stage}, {link.where}, was lost as it loaded: {first_line(error)}"
                ) from error
            if isinstance(outcome, Failed):
                raise StartupError(f"Stage {stage}, {link.where}, cannot be loaded: {outcome.error}")
        generator = self._generator
        return Pipeline(
            first=first,
            later=LaterStages(self._links, self._settings.stall_timeout),
            block_bytes=[cache.block_bytes for cache in self._plan.stage_caches],
            vocabulary=generator.drawable(generator.spec),
            drafts=bool(generator.draft or generator.spec.head_in_use),
            free_rows=free_rows(generator.spec, self._plan),
        )
