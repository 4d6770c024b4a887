"""Builds an engine's components on the GPU: checks the kernels, loads, profiles a step, and plans with what is left."""

from collections.abc import Callable

import numpy as np
import structlog
import torch
from msgspec.structs import replace

from cache.layout import LayerKind, RecurrentKind, RollingKind, blocks_for
from cache.storage import SlabStorage
from cache.views import BlockList, Kept, RecurrentState, RollingState, TableView
from config.errors import first_line
from config.settings import Settings
from engine.kernels.batch import Batch, Span
from engine.kernels.cuda.backend import CudaBackend
from engine.kernels.cuda.card import Card
from engine.kernels.interface import Adjustment, Draw
from engine.messages import GeneratorModel, Machine
from engine.models.encoder_spec import EncoderSpec
from engine.models.interface import Model, WithHead
from engine.models.precision import Precision
from engine.models.spec import ModelSpec
from engine.startup import self_check
from engine.startup.components import Components, load_models
from engine.startup.cpu import GATHER_ASKED, log_slower_path
from engine.startup.placement import warn_of_cpu
from engine.startup.planning import MemoryPlan, drawn_rows, plan_memory
from engine.token_lists import TokenBias

_Check = Callable[[CudaBackend, ModelSpec, Precision], str | None]


def build_on_gpu(
    settings: Settings,
    generator: GeneratorModel,
    encoders: tuple[EncoderSpec, ...],
    machine: Machine,
    estimate: MemoryPlan,
    card: Card,
) -> Components | None:
    """None, after a warning, if the kernels cannot be trusted."""
    gpu, draft = estimate.gpu, generator.draft.spec if generator.draft else None
    assert gpu is not None
    specs = [generator.spec] if draft is None else [generator.spec, draft]
    backend = _checked_backend(settings, specs, estimate.reserve_bytes, card)
    if backend is None:
        return None
    _announce(backend, machine.threads)
    models = load_models(settings, generator, encoders, estimate, backend)
    card.release_cached()
    # The target goes last, since capturing a graph frees the memory that an earlier step left cached.
    for spec, model in reversed(list(zip(specs, (models.target, models.draft), strict=False))):
        assert model is not None
        _profile(settings, model, generator.drawable(spec), estimate, backend, spec.generic is None)
    card.wait()
    backend.launches.update(fused=0, gather=0)
    working_bytes = card.cached_bytes()  # the widest step's, which slabs must leave to it
    if gpu.profiled_free_bytes is None:  # a successor keeps to the first worker's figure
        gpu = replace(gpu, profiled_free_bytes=card.free_bytes())
    plan = plan_memory(settings, generator.spec, gpu.multiprocessors, gpu.free_bytes, draft, encoders, gpu)

    def may_grow(committed_bytes: int, more_bytes: int) -> bool:
        return plan.may_grow(committed_bytes, more_bytes, card.free_bytes() + card.cached_bytes() - working_bytes)

    # Other processes can take a GPU's memory at any time, so a bounded pool has to ask too.
    storage = SlabStorage(plan.layout.block_bytes, may_grow, card.device)
    return Components(replace(machine, gpu=gpu), plan, backend, storage, models)


def _checked_backend(settings: Settings, specs: list[ModelSpec], reserve_bytes: int, card: Card) -> CudaBackend | None:
    """Gives up as little as it can: the graphs, then fused attention, and last the GPU."""

    dtype = getattr(torch, specs[0].resolve_precision(settings).dtype)

    def fault(test: _Check, fused: bool, graphs: bool = False) -> str | None:
        try:
            backend = CudaBackend(card, reserve_bytes, self_check.GRAPH_ROWS, fused, graphs, dtype)
        except RuntimeError as error:  # an earlier kernel's fault has made the device unusable
            return first_line(error)
        return next(filter(None, (test(backend, spec, spec.resolve_precision(settings)) for spec in specs)), None)

    asked = settings.attention == "fused"
    in_attention = fault(self_check.check_attention, fused=True) if asked else None
    fused = asked and not in_attention
    in_graphs = fault(self_check.check_graphs, fused=True, graphs=True) if fused else None
    # Last, so that it also finds a device that the others have broken.
    if fatal := fault(self_check.check_kernels, fused) or (
        None if fused else fault(self_check.check_attention, fused=False)
    ):
        warn_of_cpu(f"the GPU's kernels failed their self-check: {fatal}")
        return None
    if not fused:
        failed = f"Attention copies keys and values, because the fused kernel failed its self-check: {in_attention}."
        log_slower_path("gather", failed if asked else GATHER_ASKED)
    if in_graphs:
        log_slower_path("no_graphs", f"Decoding without CUDA graphs, which failed their self-check: {in_graphs}.")
    return CudaBackend(card, reserve_bytes, drawn_rows(settings), fused, not in_graphs, dtype)


def _profile(
    settings: Settings, model: Model, vocabulary: int, plan: MemoryPlan, backend: CudaBackend, graphs: bool
) -> None:
    """Captures every graph, and then takes the widest step. All of it reads and writes one scratch block."""
    storage = SlabStorage(plan.layout.block_bytes, device=backend.torch_device)
    if not storage.grow(1, insist=True):
        raise torch.OutOfMemoryError

    def batch(widths: list[int]) -> Batch:
        kinds = [group.kind for group in plan.layout.groups]
        return Batch([Span([0] * width, 0, [_scratch(kind, width) for kind in kinds]) for width in widths], storage)

    for size in reversed(backend.buckets) if graphs else []:  # the smaller reuse the memory of the larger
        hidden = model.forward(decodes := batch([1] * size), list(range(size)))
        if isinstance(model, WithHead) and model.draft_head:
            model.draft_head.forward(decodes, hidden)
    tokens = settings.max_num_batched_tokens
    width = min(tokens, plan.max_model_len)
    widest = batch([min(width, tokens - first) for first in range(0, tokens, width)])
    logits = model.logits(model.forward(widest, list(range(tokens)))[: drawn_rows(settings)])
    penalty = Adjustment(None, TokenBias(), np.zeros(1, np.int64), 1.1, np.zeros(1))
    backend.draw(logits, vocabulary, [Draw(row, 1.0, 2, 0.9, 0.0, 0, penalty, 1) for row in range(len(logits))])
    backend.draw(logits, vocabulary, [Draw(0, 0.0, 0, 1.0, 0.0, 0)])  # plain rows compile a kernel of their own


def _scratch(kind: LayerKind, width: int) -> TableView:
    if isinstance(kind, RollingKind):
        return RollingState(0, kind.width, 0, 0, 0, None)
    if isinstance(kind, RecurrentKind):
        return RecurrentState(0, 0, (Kept(width, (0,) * kind.blocks),))
    return BlockList(0, [0] * blocks_for(width))


def _announce(backend: CudaBackend, threads: int) -> None:
    card = backend.card
    structlog.get_logger().info(
        "backend_ready",
        message=f"Using the cuda back end on {card.name}. It has passed its self-check, but is otherwise untested "
        "on a GPU. The last digits of its results can vary with the batch.",
        backend=backend.name,
        instruction_set=None,
        threads=threads,
        device=card.name,
        multiprocessors=card.multiprocessors,
        graph_rows=backend.buckets,
    )
