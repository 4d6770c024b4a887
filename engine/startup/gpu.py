"""Builds a worker's models on the GPU: loads them, checks their kernels, warms up, and plans with what is left."""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import structlog
import torch
from msgspec.structs import replace

from cache.staging import Staging
from cache.storage import SlabStorage
from config.errors import first_line
from config.settings import Settings
from engine.embedding.bodies import EncoderInput
from engine.embedding.encoder import load_encoders
from engine.kernels.cuda.card import Card
from engine.messages import GeneratorModel, Machine
from engine.models.encoder_spec import EncoderSpec
from engine.models.interface import LanguageModel
from engine.models.spec import ModelSpec
from engine.startup import self_check
from engine.startup.checks.findings import Limits
from engine.startup.checks.recording import RecordingBackend
from engine.startup.checks.whole_model import CheckedModel
from engine.startup.components import DeviceParts, EncoderParts, Models, assemble_stage, load_models
from engine.startup.cpu import GATHER_ASKED, log_slower_path
from engine.startup.device_choice import choose_plan, warn_of_cpu
from engine.startup.encoder_plan import EncoderPlan
from engine.startup.planning import MemoryPlan, drawn_rows
from engine.startup.self_check import Trial
from engine.startup.stages import LoadingStages
from engine.startup.warm_up import warm_up, warm_up_encoders

Path = Literal["graphs", "no_graphs", "gather", "cpu"]  # how a model runs, from the fastest way to the slowest

_WARNINGS = {
    "no_graphs": "Decoding without CUDA graphs, which failed their self-check: {}.",
    "gather": "Attention copies keys and values, because the fused kernel failed its self-check: {}.",
}
_NAMED_CASES = 3  # in a message


@dataclass(frozen=True)
class _Fault:
    """What the self-check found, and the fastest way that does without the kernel."""

    text: str
    fallback: Path


@dataclass(frozen=True, kw_only=True)
class _Loaded:
    """Models that have passed the self-check and are warmed up."""

    models: Models
    trial: Trial
    free_bytes: int  # on the card, with the graphs and the widest step in memory
    working_bytes: int  # the widest step's, which slabs must leave to it


def build_on_gpu(
    settings: Settings,
    generator: GeneratorModel,
    encoders: tuple[EncoderSpec, ...],
    machine: Machine,
    estimate: MemoryPlan,
    card: Card,
) -> DeviceParts | None:
    """Builds the one stage of the `estimate`.

    It returns None after a warning if the kernels cannot be trusted, or if `auto` finds too little room after all.
    """
    loaded = _load_fastest(settings, card, lambda path: _load(settings, generator, encoders, estimate, card, path))
    if loaded is None:
        return None
    plan = estimate
    if machine.placement is None:  # a successor keeps to the first worker's figures
        assert estimate.gpu is not None
        gpus = (replace(estimate.gpu, profiled_free_bytes=loaded.free_bytes),)
        machine = replace(machine, gpus=gpus, placement=estimate.placement)
        draft = generator.draft.spec if generator.draft else None
        plan = choose_plan(settings, gpus, machine, generator.spec, draft, encoders)
    if plan.placement != estimate.placement:
        return None
    backend = loaded.trial.backend
    working_bytes = loaded.working_bytes
    _announce(loaded.trial, machine.threads, plan.step_tokens, _why_inexact(settings, generator.spec, backend.fused))

    def may_grow(committed_bytes: int, more_bytes: int) -> bool:
        return plan.may_grow(committed_bytes, more_bytes, card.free_bytes() + card.cached_bytes() - working_bytes)

    staging = None
    if settings.disk_cache_budget and not card.interpreted:
        staging = Staging(plan.layout.block_bytes, card.device)
    # Other processes can take a GPU's memory at any time, so a bounded pool has to ask too.
    storage = SlabStorage(plan.layout.block_bytes, may_grow, card.device, staging)
    stage = assemble_stage(generator, plan, 0, loaded.models, backend, storage)
    executor = LoadingStages(settings, generator, machine, plan).join(stage)
    return DeviceParts(machine=machine, plan=plan, executor=executor, models=loaded.models)


def build_encoders_on_gpu(
    settings: Settings, specs: tuple[EncoderSpec, ...], machine: Machine, plan: EncoderPlan, card: Card
) -> EncoderParts | None:
    """Loads and checks models that are served alone, or returns None after a warning if the kernels are wrong."""
    dtype = getattr(torch, specs[0].dtype)
    backend = RecordingBackend(card, reserve_bytes=0, most_rows=1, graphs=False, dtype=dtype)
    encoders = load_encoders(specs, backend)
    longest = max(spec.max_tokens for spec in specs)
    limits = Limits(step_tokens=max(plan.step_tokens, longest), context=longest, dtype=dtype)
    trial = Trial(backend=backend, models=[], limits=limits)
    fault = self_check.check_kernels(trial)
    backend.take_samples()
    if fault:
        _warn_of_kernels(fault)
        return None
    warm_up_encoders(encoders.values())
    for spec in specs:  # if the longest input has no room, this is the time to find out
        encoders[spec.role].encode([EncoderInput([3] * spec.max_tokens)])
    _announce(trial, machine.threads, plan.step_tokens, "embedding and reranking models take the generic path there")
    assert plan.gpu is not None
    return EncoderParts(machine=replace(machine, gpus=(plan.gpu,)), plan=plan, backend=backend, encoders=encoders)


def _load_fastest(settings: Settings, card: Card, load: Callable[[Path], _Loaded | _Fault]) -> _Loaded | None:
    """Loads for the fastest way that passes the self-check, or returns None if that is the CPU.

    It gives up as little as it can: the graphs, then fused attention, and last the GPU. Layers are packed for one way,
    so each further try loads them again.
    """
    path: Path = "graphs" if settings.attention == "fused" else "gather"
    warning = GATHER_ASKED
    while isinstance(outcome := load(path), _Fault):
        if outcome.fallback == "cpu" or _is_broken(card):
            _warn_of_kernels(outcome.text)
            return None
        path = outcome.fallback
        warning = _WARNINGS[path].format(outcome.text)
        gc.collect()
        card.release_cached()
    if path != "graphs":
        log_slower_path(path, warning)
    return outcome


def _load(
    settings: Settings,
    generator: GeneratorModel,
    encoders: tuple[EncoderSpec, ...],
    estimate: MemoryPlan,
    card: Card,
    path: Path,
) -> _Loaded | _Fault:
    """Loads the models for one way of running, checks them and warms them up."""
    dtype = getattr(torch, estimate.precision.dtype)
    backend = RecordingBackend(
        card,
        estimate.reserve_bytes,
        drawn_rows(settings, estimate.step_tokens),
        fused=path != "gather",
        graphs=path == "graphs",
        dtype=dtype,
        step_tokens=estimate.step_tokens,
        exact=_is_quantized(settings, generator.spec),
    )
    models = load_models(settings, generator, encoders, estimate, 0, backend)
    limits = Limits(step_tokens=estimate.layout.step_tokens, context=estimate.max_model_len, dtype=dtype)
    trial = Trial(backend=backend, models=_checked_models(generator, models, estimate), limits=limits)
    if fault := self_check.check_kernels(trial):
        return _Fault(fault, "cpu")
    if fault := self_check.check_attention(trial):
        return _Fault(fault, "cpu" if path == "gather" else "gather")
    backend.take_samples()
    card.release_cached()

    try:
        warm_up(settings, generator, models, estimate, backend)
        card.wait()
    except Exception as error:
        if path != "graphs" or isinstance(error, torch.OutOfMemoryError):
            raise
        return _Fault(f"capturing them failed ({first_line(error)})", "no_graphs")
    loaded = _Loaded(models=models, trial=trial, free_bytes=card.free_bytes(), working_bytes=card.cached_bytes())
    if path == "graphs" and (fault := self_check.check_graphs(trial)):
        return _Fault(fault, "no_graphs")
    backend.launches.update(fused=0, gather=0)
    return loaded


def _checked_models(generator: GeneratorModel, models: Models, plan: MemoryPlan) -> list[CheckedModel]:
    """The model and any draft model, as the self-check takes them."""
    pairs: list[tuple[ModelSpec, LanguageModel]] = [(generator.spec, models.target)]
    if generator.draft and models.draft:
        pairs.append((generator.draft.spec, models.draft))
    return [
        CheckedModel(
            model=model,
            layout=plan.layout,
            vocabulary=generator.drawable(spec),
            adapters=len(spec.adapters),
            has_graphs=spec.generic is None,
        )
        for spec, model in pairs
    ]


def _is_broken(card: Card) -> bool:
    """Whether a kernel's fault has left the device unusable for this process."""
    try:
        card.wait()
    except RuntimeError:
        return True
    return False


def _warn_of_kernels(fault: str) -> None:
    warn_of_cpu(f"the GPU's kernels failed their self-check: {fault}")


def _is_quantized(settings: Settings, spec: ModelSpec) -> bool:
    return bool(spec.stored or settings.quantization)


def _why_inexact(settings: Settings, spec: ModelSpec, fused: bool) -> str | None:
    """Why the model is not meant to give the same bits in any batch, or None if it is."""
    if spec.generic:
        return "the model takes the generic path"
    if not fused:
        return "attention is gathered"
    if not _is_quantized(settings, spec):
        return "cuBLAS multiplies matrices of floats in wide steps"
    return None


def _announce(trial: Trial, threads: int, step_tokens: int, why_inexact: str | None) -> None:
    """Logs the backend_ready event. It promises the same bits only if they are meant, and the self-check found them."""
    backend = trial.backend
    card = backend.card
    varying = list(trial.findings.varying)
    if why_inexact is None and varying:
        more = f" and {len(varying) - _NAMED_CASES} more" if len(varying) > _NAMED_CASES else ""
        why_inexact = f"the self-check found, against the design, that those of {', '.join(varying[:_NAMED_CASES])}"
        why_inexact += f"{more} do"
    exactness = "A request gets the same bits in any batch, as the self-check found for each kernel."
    if why_inexact:
        exactness = f"The last digits of its results can vary with the batch, because {why_inexact}."
    structlog.get_logger().info(
        "backend_ready",
        message=f"Using the cuda back end on {card.name}, with steps of up to {step_tokens:,} tokens. It has passed "
        f"its self-check on the loaded weights, but is otherwise untested on a GPU. {exactness}",
        backend=backend.name,
        instruction_set=None,
        threads=threads,
        device=card.name,
        multiprocessors=card.multiprocessors,
        max_num_batched_tokens=step_tokens,
        graph_rows=backend.buckets,
        prompt_graph_rows=backend.step_sizes,
        self_check_cases=trial.findings.cases,
        self_check_seconds=round(trial.seconds, 1),
        exact=why_inexact is None,
        varies_with_batch=varying,
    )
