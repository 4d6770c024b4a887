"""Builds an engine's components on the GPU where the settings and the machine allow it, and otherwise on the CPU."""

import contextlib
import gc

import torch

from config.errors import StartupError, first_line
from config.machine import default_threads, measure_memory
from config.settings import Settings
from engine.kernels.cuda.card import Card, find_card
from engine.messages import GeneratorModel, Machine
from engine.models.encoder_spec import EncoderSpec
from engine.startup.components import Components
from engine.startup.cpu import build_on_cpu
from engine.startup.placement import decline, plan_on_gpu


def build_components(
    settings: Settings, generator: GeneratorModel, encoders: tuple[EncoderSpec, ...], first: Machine | None
) -> Components:
    """A worker's successor stays on its device, since the front end has promised that plan's context."""
    machine = first or Machine(measure_memory(), settings.threads or default_threads())
    torch.set_num_threads(machine.threads)
    if first is None:
        built = None if settings.device == "cpu" else _try_gpu(settings, generator, encoders, machine)
    elif first.gpu is None:
        built = None
    elif (built := _try_gpu(settings.model_copy(update={"device": "cuda"}), generator, encoders, machine)) is None:
        raise StartupError("The GPU that the last worker used no longer passes the self-check.")
    return built or build_on_cpu(settings, generator, encoders, machine)


def _try_gpu(
    settings: Settings, generator: GeneratorModel, encoders: tuple[EncoderSpec, ...], machine: Machine
) -> Components | None:
    card = find_card(may_interpret=settings.device == "cuda")
    found = (machine.gpu or card.describe()) if isinstance(card, Card) else card
    plan = plan_on_gpu(settings, found, generator.spec, generator.draft.spec if generator.draft else None, encoders)
    if plan is None:
        return None
    assert isinstance(card, Card)
    try:
        from engine.startup.gpu import build_on_gpu  # imports Triton

        return build_on_gpu(settings, generator, encoders, machine, plan, card)
    except torch.OutOfMemoryError:
        reason = f"the {card.name} ran out of memory while loading the model or trying its widest step"
    except Exception as error:  # whatever it is, the CPU may not mind
        if isinstance(error, StartupError) and settings.device == "cuda":
            raise
        reason = f"starting on the {card.name} failed ({first_line(error)})"
    decline(settings, reason)
    gc.collect()  # of what was loaded
    with contextlib.suppress(RuntimeError):  # the device may be broken
        card.release_cached()
    return None
