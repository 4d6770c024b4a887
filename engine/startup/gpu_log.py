"""Logs the backend_ready event of a worker that uses GPUs: what runs where, and whether its bits vary."""

from collections.abc import Mapping, Sequence

import structlog

from config.settings import Settings
from engine.models.placement import StagePlacement
from engine.models.spec import ModelSpec
from engine.startup.cpu import OpenedBackend
from engine.startup.planning import MemoryPlan
from engine.startup.self_check import Trial

_NAMED_CASES = 3  # in a message


def is_quantized(settings: Settings, spec: ModelSpec) -> bool:
    return bool(spec.stored or settings.quantization)


def announce_stages(
    settings: Settings,
    spec: ModelSpec,
    plan: MemoryPlan,
    stages: Sequence[int],
    trials: Mapping[int, Trial],
    cpu: OpenedBackend | None,
) -> None:
    """Logs one event for all the `stages` of this process. Those on GPUs have `trials`."""
    placed = [plan.placement.stages[stage] for stage in stages]
    places = [trial.backend.card.name for trial in trials.values()]
    if len(plan.placement.stages) > 1:
        places = [
            f"{trial.backend.card.name} (cuda:{trial.backend.card.index}) for {_layers(plan.placement.stages[stage])}"
            for stage, trial in trials.items()
        ]
    cpu_layers = [layer for each in placed if each.device == "cpu" for layer in each.layers]
    cpu_experts = [layer for each in placed for layer in each.cpu_experts]
    on_cpu = [_layers(each) for each in placed if each.device == "cpu"]
    if cpu_experts:
        on_cpu.append(
            "the experts of 1 layer" if len(cpu_experts) == 1 else f"the experts of {len(cpu_experts)} layers"
        )
    _announce(
        list(trials.values()),
        places=" and on ".join(places),
        step_tokens=plan.step_tokens,
        remark=f" The CPU computes {' and '.join(on_cpu)}, using {cpu.description}" if cpu else "",
        why_inexact=_why_inexact(settings, spec, all(trial.backend.fused for trial in trials.values()), cpu),
        instruction_set=cpu.instruction_set if cpu else None,
        threads=max(each.threads for each in placed),
        cpu_layers=len(cpu_layers),
        cpu_expert_layers=len(cpu_experts),
    )


def announce_encoders(trial: Trial, threads: int, step_tokens: int) -> None:
    _announce(
        [trial],
        places=trial.backend.card.name,
        step_tokens=step_tokens,
        why_inexact="embedding and reranking models take the generic path there",
        threads=threads,
    )


def _layers(stage: StagePlacement) -> str:
    return f"layer {stage.first}" if len(stage.layers) == 1 else f"layers {stage.first} to {stage.end - 1}"


def _why_inexact(settings: Settings, spec: ModelSpec, fused: bool, cpu: OpenedBackend | None) -> str | None:
    """Why the model is not meant to give the same bits in any batch, or None if it is."""
    if spec.generic:
        return "the model takes the generic path"
    if not fused:
        return "attention is gathered"
    if not is_quantized(settings, spec):
        return "cuBLAS multiplies matrices of floats in wide steps"
    if cpu and cpu.instruction_set is None:
        return "the CPU's layers run on the reference back end"
    return None


def _announce(
    trials: Sequence[Trial],
    *,
    places: str,
    step_tokens: int,
    why_inexact: str | None,
    threads: int,
    remark: str = "",
    instruction_set: str | None = None,
    cpu_layers: int = 0,
    cpu_expert_layers: int = 0,
) -> None:
    """Logs the event. It promises the same bits only if they are meant, and the self-check found them on every card."""
    backend = trials[0].backend
    varying = list(dict.fromkeys(case for trial in trials for case in trial.findings.varying))
    if why_inexact is None and varying:
        more = f" and {len(varying) - _NAMED_CASES} more" if len(varying) > _NAMED_CASES else ""
        why_inexact = f"the self-check found, against the design, that those of {', '.join(varying[:_NAMED_CASES])}"
        why_inexact += f"{more} do"
    exactness = "A request gets the same bits in any batch, as the self-check found for each kernel."
    if why_inexact:
        exactness = f"The last digits of its results can vary with the batch, because {why_inexact}."
    structlog.get_logger().info(
        "backend_ready",
        message=f"Using the cuda back end on {places}, with steps of up to {step_tokens:,} tokens. It has passed "
        f"its self-check on the loaded weights, but is otherwise untested on a GPU. {exactness}{remark}",
        backend=backend.name,
        instruction_set=instruction_set,
        threads=threads,
        device=backend.card.name,
        multiprocessors=backend.card.multiprocessors,
        gpus=list(dict.fromkeys(trial.backend.card.index for trial in trials)),
        cpu_layers=cpu_layers,
        cpu_expert_layers=cpu_expert_layers,
        max_num_batched_tokens=step_tokens,
        graph_rows=backend.buckets,
        prompt_graph_rows=backend.step_sizes,
        self_check_cases=sum(trial.findings.cases for trial in trials),
        self_check_seconds=round(sum(trial.seconds for trial in trials), 1),
        exact=why_inexact is None,
        varies_with_batch=varying,
    )
