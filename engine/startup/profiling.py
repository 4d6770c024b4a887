"""Builds a placement that has this machine's GPUs: loads it, and plans again with the room that they turn out to have.

The first plan rests on an estimate. Where the measure calls for another placement, that one is loaded in its place.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import structlog
import torch
from msgspec.structs import replace

from config.errors import StartupError
from config.settings import Settings
from engine.execution.executor import Executor
from engine.execution.stage import EarlyStage, LastStage, Stage
from engine.execution.stage_chain import StageChain
from engine.execution.step import Overlap
from engine.messages import GeneratorModel, Machine
from engine.models.encoder_spec import EncoderSpec
from engine.models.placement import Placement
from engine.models.spec import ModelSpec
from engine.startup.checks.findings import KernelError
from engine.startup.components import DeviceParts
from engine.startup.device_choice import choose_plan
from engine.startup.gpu import (
    Cards,
    LoadedStages,
    StagesToLoad,
    assemble_stages,
    load_stages,
    release_memory,
    warn_of_kernels,
)
from engine.startup.planning import MemoryPlan, Planner
from engine.startup.stages import free_rows

_MOST_LOADS = 3  # the last placement is kept, whatever room it leaves


@dataclass(frozen=True, kw_only=True)
class GpuBuilder:
    """Builds one worker's models on its GPUs, and on the CPU what the placement leaves to that."""

    settings: Settings
    generator: GeneratorModel
    encoders: tuple[EncoderSpec, ...]
    machine: Machine  # with all its GPUs. A successor's also has the first worker's placement and measures.
    cards: Cards

    def build(self, estimate: MemoryPlan) -> DeviceParts | None:
        """Returns None after a warning if the kernels are wrong, or if `auto` finds too little room after all."""
        if self.machine.placement:
            return self._build_again(estimate)
        try:
            return self._build_first(estimate)
        except KernelError as error:
            warn_of_kernels(str(error))
        return None

    def _build_again(self, plan: MemoryPlan) -> DeviceParts:
        """Builds for a successor, which chooses nothing."""
        try:
            return self._assemble(self.machine, plan, load_stages(self._wanted(plan)))
        except KernelError as error:
            raise StartupError(
                f"The GPU that the last worker used no longer passes the self-check: {error}."
            ) from error

    def _build_first(self, plan: MemoryPlan) -> DeviceParts | None:
        for _ in range(_MOST_LOADS - 1):
            outcome = self._try(plan)
            if not isinstance(outcome, MemoryPlan):
                return outcome
            release_memory(self._wanted(plan).used_cards)
            plan = outcome
        loaded = load_stages(self._wanted(plan))
        machine = self._measured(plan.placement, loaded.free_bytes)
        planner = Planner(self.settings, machine, self.generator.spec, self._draft_spec, self.encoders)
        return self._assemble(machine, dataclasses.replace(planner.plan(plan.placement), reason=plan.reason), loaded)

    def _try(self, plan: MemoryPlan) -> DeviceParts | MemoryPlan | None:
        """Loads the plan's placement, and returns what `build` does, or else a better plan."""
        wanted = self._wanted(plan)
        try:
            loaded = load_stages(wanted)
        except torch.OutOfMemoryError:
            full = self._measured(plan.placement, {card.index: 0 for card in wanted.used_cards})
            lighter = self._choose(full, self.settings.model_copy(update={"device": "cuda"}))
            if lighter.placement == plan.placement or not lighter.room_tokens:
                raise
            _log_loading_again("a GPU ran out of memory while loading it or trying its widest step")
            return lighter
        machine = self._measured(plan.placement, loaded.free_bytes)
        final = self._choose(machine, self.settings)
        if final.gpu is None:
            return None
        if final.placement == plan.placement:
            return self._assemble(machine, final, loaded)
        _log_loading_again("it left less room for the cache than was estimated")
        return final

    @property
    def _draft_spec(self) -> ModelSpec | None:
        return self.generator.draft.spec if self.generator.draft else None

    def _wanted(self, plan: MemoryPlan) -> StagesToLoad:
        return StagesToLoad(
            settings=self.settings,
            generator=self.generator,
            encoders=self.encoders,
            plan=plan,
            stages=range(len(plan.placement.stages)),
            cards=self.cards,
        )

    def _measured(self, placement: Placement, free_bytes: Mapping[int, int]) -> Machine:
        """The machine with this placement loaded, which has left so many bytes free on the cards that it uses."""
        gpus = tuple(replace(gpu, profiled_free_bytes=free_bytes.get(gpu.index)) for gpu in self.machine.gpus)
        return replace(self.machine, gpus=gpus, placement=placement)

    def _choose(self, machine: Machine, settings: Settings) -> MemoryPlan:
        return choose_plan(settings, machine.gpus, machine, self.generator.spec, self._draft_spec, self.encoders)

    def _assemble(self, machine: Machine, plan: MemoryPlan, loaded: LoadedStages) -> DeviceParts:
        stages = assemble_stages(self.settings, self.generator, plan, loaded)
        return DeviceParts(
            machine=machine,
            plan=plan,
            executor=_executor(stages, self.generator.spec, plan),
            models=loaded.models[0],
            backends=[stage.backend for stage in stages],
        )


def _executor(stages: Sequence[Stage], spec: ModelSpec, plan: MemoryPlan) -> Executor:
    """The stages as one. They work on different sequences only where each has a card to itself.

    Otherwise one device does most of the work, and would read its weights once for each share of the sequences.
    """
    last = stages[-1]
    assert isinstance(last, LastStage)
    early = [stage for stage in stages if isinstance(stage, EarlyStage)]
    if not early:
        return last
    if len(plan.devices) == len(stages) and all(device.gpu for device in plan.devices):
        return StageChain(early, last, Overlap(steps=len(stages), free_rows=free_rows(spec, plan)))
    return StageChain(early, last, last.overlap)


def _log_loading_again(reason: str) -> None:
    message = f"Loading the model again with another placement, because {reason}."
    structlog.get_logger().info("placement_changed", message=message)
