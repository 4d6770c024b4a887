"""Loads stages on GPUs, with any that the CPU has beside them: checks their kernels, warms up, and measures."""

import gc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from msgspec.structs import replace

from cache.staging import Staging
from cache.storage import SlabStorage
from config.errors import StartupError, first_line
from config.settings import Settings
from engine.embedding.bodies import EncoderInput
from engine.embedding.encoder import load_encoders
from engine.execution.stage import Stage
from engine.kernels.cuda.card import Card
from engine.kernels.interface import Backend
from engine.messages import GeneratorModel, Machine
from engine.models.encoder_spec import EncoderSpec
from engine.models.weights import CpuExperts
from engine.startup import self_check
from engine.startup.checks.findings import KernelError, Limits
from engine.startup.checks.recording import RecordingBackend
from engine.startup.components import EncoderParts, Models, StageParts, assemble_stage, load_models
from engine.startup.cpu import (
    GATHER_ASKED,
    OpenedBackend,
    finish_loading,
    host_storage,
    log_slower_path,
    open_backend,
)
from engine.startup.device_choice import warn_of_cpu
from engine.startup.encoder_plan import EncoderPlan
from engine.startup.gpu_log import announce_encoders, announce_stages, is_quantized
from engine.startup.model_part import parts_of
from engine.startup.planning import MemoryPlan, drawn_rows
from engine.startup.self_check import Trial
from engine.startup.warm_up import WarmedStage, warm_up, warm_up_encoders

Path = Literal["graphs", "no_graphs", "gather", "cpu"]  # how a model runs, from the fastest way to the slowest
Cards = Mapping[int, Card]  # by CUDA's number

_WARNINGS = {
    "no_graphs": "Decoding without CUDA graphs, which failed their self-check: {}.",
    "gather": "Attention copies keys and values, because the fused kernel failed its self-check: {}.",
}


@dataclass(frozen=True, kw_only=True)
class StagesToLoad:
    """The stages of a plan that this process is to run. All of them take turns in one thread."""

    settings: Settings
    generator: GeneratorModel
    encoders: tuple[EncoderSpec, ...]  # for the first stage
    plan: MemoryPlan
    stages: Sequence[int]  # their places in the placement
    cards: Cards

    @property
    def used_cards(self) -> list[Card]:
        placed = [self.plan.placement.stages[stage] for stage in self.stages]
        return [self.cards[index] for index in dict.fromkeys(each.gpu for each in placed if each.device == "cuda")]


@dataclass(frozen=True, kw_only=True)
class LoadedStages:
    """Stages that have passed the self-check and are warmed up."""

    models: dict[int, Models]  # by stage
    trials: dict[int, Trial]  # of the stages on GPUs
    cpu: OpenedBackend | None  # which has any other stage, and any experts that the GPUs leave to it
    free_bytes: dict[int, int]  # by card, with the graphs and the widest step in memory
    working_bytes: dict[int, int]  # by card: the widest step's, which slabs must leave to it


@dataclass(frozen=True)
class _Fault:
    """What the self-check found, and the fastest way that does without the kernel."""

    text: str
    fallback: Path


def load_stages(wanted: StagesToLoad) -> LoadedStages:
    """Loads for the fastest way that passes the self-check, or raises KernelError if that is the CPU.

    It gives up as little as it can, on all cards alike: the graphs, then fused attention, and last the GPUs. Layers are
    packed for one way, so each further try loads them again.
    """
    cards = wanted.used_cards
    cards[0].make_current()  # for the encoders, which share the first stage's back end
    path: Path = "graphs" if wanted.settings.attention == "fused" else "gather"
    warning = GATHER_ASKED
    while isinstance(outcome := _load(wanted, path), _Fault):
        if outcome.fallback == "cpu" or any(map(_is_broken, cards)):
            raise KernelError(outcome.text)
        path = outcome.fallback
        warning = _WARNINGS[path].format(outcome.text)
        release_memory(cards)
    if path != "graphs":
        log_slower_path(path, warning)
    return outcome


def assemble_stages(
    settings: Settings, generator: GeneratorModel, plan: MemoryPlan, loaded: LoadedStages
) -> list[Stage]:
    """Gives each stage a storage as the final plan has it, and logs the backend_ready event."""
    announce_stages(settings, generator.spec, plan, list(loaded.models), loaded.trials, loaded.cpu)
    stages = []
    for stage, models in loaded.models.items():
        backend: Backend
        if trial := loaded.trials.get(stage):
            backend = trial.backend
            card = trial.backend.card
            storage = _card_storage(settings, plan, stage, card, loaded.working_bytes[card.index])
        else:
            assert loaded.cpu
            backend = loaded.cpu.backend
            storage = host_storage(plan, stage)
        stages.append(assemble_stage(generator, plan, stage, models, backend, storage))
    if loaded.cpu:
        finish_loading(settings, loaded.cpu.backend)
    return stages


def build_stage_on_gpu(
    settings: Settings,
    generator: GeneratorModel,
    encoders: tuple[EncoderSpec, ...],
    plan: MemoryPlan,
    stage: int,
    card: Card,
) -> StageParts:
    """Builds one stage of a final plan, in a process of its own and in the thread that is to run it."""
    cards = {plan.placement.stages[stage].gpu: card}  # the process may know it by another number
    wanted = StagesToLoad(
        settings=settings, generator=generator, encoders=encoders, plan=plan, stages=[stage], cards=cards
    )
    try:
        loaded = load_stages(wanted)
    except KernelError as error:
        raise StartupError(f"The kernels failed their self-check on the {card.name}: {error}.") from error
    [built] = assemble_stages(settings, generator, plan, loaded)
    return StageParts(stage=built, models=loaded.models[stage])


def release_memory(cards: Sequence[Card]) -> None:
    """Gives the cards back the memory of models that nothing refers to any more."""
    gc.collect()
    for card in cards:
        card.release_cached()


def build_encoders_on_gpu(
    settings: Settings, specs: tuple[EncoderSpec, ...], machine: Machine, plan: EncoderPlan, card: Card
) -> EncoderParts | None:
    """Loads and checks models that are served alone, or returns None after a warning if the kernels are wrong."""
    card.make_current()
    dtype = getattr(torch, specs[0].dtype)
    backend = RecordingBackend(card, reserve_bytes=0, most_rows=1, graphs=False, dtype=dtype)
    encoders = load_encoders(specs, backend)
    longest = max(spec.max_tokens for spec in specs)
    limits = Limits(step_tokens=max(plan.step_tokens, longest), context=longest, dtype=dtype)
    trial = Trial(backend=backend, models=[], limits=limits)
    fault = self_check.check_kernels(trial)
    backend.take_samples()
    if fault:
        warn_of_kernels(fault)
        return None
    warm_up_encoders(encoders.values())
    for spec in specs:  # if the longest input has no room, this is the time to find out
        encoders[spec.role].encode([EncoderInput([3] * spec.max_tokens)])
    announce_encoders(trial, machine.threads, plan.step_tokens)
    assert plan.gpu is not None
    return EncoderParts(machine=replace(machine, gpus=(plan.gpu,)), plan=plan, backend=backend, encoders=encoders)


def _load(wanted: StagesToLoad, path: Path) -> LoadedStages | _Fault:
    """Loads the stages for one way of running, checks them and warms them up."""
    plan = wanted.plan
    cards = wanted.used_cards
    cpu = _open_cpu(wanted)
    models: dict[int, Models] = {}
    trials: dict[int, Trial] = {}
    for stage in wanted.stages:
        placed = plan.placement.stages[stage]
        if placed.device == "cpu":
            assert cpu
            models[stage] = load_models(wanted.settings, wanted.generator, wanted.encoders, plan, stage, cpu.backend)
            continue
        with wanted.cards[placed.gpu].current():
            models[stage], trials[stage] = _load_on_card(wanted, stage, path, cpu)
            if fault := _check_before_warm_up(trials[stage], path):
                return _located(fault, trials[stage], cards)

    warmed = [WarmedStage(trial.backend, models[stage], trial.models) for stage, trial in trials.items()]
    try:
        warm_up(wanted.settings, plan, warmed)
        for card in cards:
            card.wait()
    except Exception as error:
        if path != "graphs" or isinstance(error, torch.OutOfMemoryError):
            raise
        return _Fault(f"capturing them failed ({first_line(error)})", "no_graphs")
    loaded = LoadedStages(
        models=models,
        trials=trials,
        cpu=cpu,
        free_bytes={card.index: card.free_bytes() for card in cards},
        working_bytes={card.index: card.cached_bytes() for card in cards},
    )
    for trial in trials.values():
        if path == "graphs" and (text := self_check.check_graphs(trial)):
            return _located(_Fault(text, "no_graphs"), trial, cards)
        trial.backend.launches.update(fused=0, gather=0)
    return loaded


def _open_cpu(wanted: StagesToLoad) -> OpenedBackend | None:
    """The one back end for all that the CPU computes, if it has anything to. Its users never run at the same time."""
    plan = wanted.plan
    placed = {stage: plan.placement.stages[stage] for stage in wanted.stages}
    on_cpu = [stage for stage, each in placed.items() if each.device == "cpu"]
    has_experts = any(each.cpu_experts for each in placed.values())
    if not on_cpu and not has_experts:
        return None
    threads = max(each.threads for each in placed.values())
    reserve_bytes = max((plan.stage_caches[stage].workspace_bytes for stage in on_cpu), default=0)
    quantized = bool(wanted.generator.spec.stored)
    cpu = open_backend(wanted.settings, plan.precision, threads, reserve_bytes, quantized, attends=bool(on_cpu))
    if has_experts and cpu.instruction_set is None:
        raise StartupError("Experts on the CPU beside a GPU need the native kernels, which are not installed.")
    return cpu


def _load_on_card(wanted: StagesToLoad, stage: int, path: Path, cpu: OpenedBackend | None) -> tuple[Models, Trial]:
    """Loads one stage on a back end of its own, and returns it with what the self-check needs of it."""
    settings = wanted.settings
    plan = wanted.plan
    placed = plan.placement.stages[stage]
    dtype = getattr(torch, plan.precision.dtype)
    backend = RecordingBackend(
        wanted.cards[placed.gpu],
        plan.stage_caches[stage].workspace_bytes,
        drawn_rows(settings, plan.step_tokens),
        fused=path != "gather",
        graphs=path == "graphs",
        dtype=dtype,
        step_tokens=plan.step_tokens,
        exact=is_quantized(settings, wanted.generator.spec),
    )
    cpu_experts = None
    if cpu and placed.cpu_experts:
        cpu_experts = CpuExperts(layers=placed.cpu_experts, backend=cpu.backend, reach=backend.experts_on_cpu)
    encoders = wanted.encoders if stage == 0 else ()
    models = load_models(settings, wanted.generator, encoders, plan, stage, backend, cpu_experts)
    if cpu:
        cpu.backend.wait()
    limits = Limits(step_tokens=plan.layout.step_tokens, context=plan.max_model_len, dtype=dtype)
    parts = parts_of(wanted.generator, models, plan, stage)
    return models, Trial(backend=backend, models=parts, limits=limits, tower=models.tower)


def _check_before_warm_up(trial: Trial, path: Path) -> _Fault | None:
    if text := self_check.check_kernels(trial):
        return _Fault(text, "cpu")
    if text := self_check.check_attention(trial):
        return _Fault(text, "cpu" if path == "gather" else "gather")
    trial.backend.take_samples()
    trial.backend.card.release_cached()
    return None


def _located(fault: _Fault, trial: Trial, cards: Sequence[Card]) -> _Fault:
    """The fault, which names its card if there are several."""
    return fault if len(cards) == 1 else _Fault(f"on cuda:{trial.backend.card.index}, {fault.text}", fault.fallback)


def _card_storage(settings: Settings, plan: MemoryPlan, stage: int, card: Card, working_bytes: int) -> SlabStorage:
    """A stage's storage on a GPU. Other processes can take that memory at any time, so a bounded pool asks too."""
    block_bytes = plan.stage_caches[stage].block_bytes

    def may_grow(committed_bytes: int, more_bytes: int) -> bool:
        on_the_card = committed_bytes // block_bytes * plan.device_of(stage).block_bytes
        return plan.may_grow(on_the_card, more_bytes, card.free_bytes() + card.cached_bytes() - working_bytes, stage)

    staging = None
    if settings.disk_cache_budget and not card.interpreted:
        staging = Staging(block_bytes, card.device)
    return SlabStorage(block_bytes, may_grow, card.device, staging)


def _is_broken(card: Card) -> bool:
    """Whether a kernel's fault has left the device unusable for this process."""
    try:
        card.wait()
    except RuntimeError:
        return True
    return False


def warn_of_kernels(fault: str) -> None:
    warn_of_cpu(f"the GPU's kernels failed their self-check: {fault}")
