"""Runs all that may serve on a GPU once before `ready`, so that every kernel is compiled and every graph captured."""

import numpy as np
import torch

from cache.layout import LayerKind, RecurrentKind, RollingKind, blocks_for
from cache.storage import SlabStorage
from cache.views import BlockList, KeptState, RecurrentState, RollingState, TableView
from config.settings import Settings
from engine.kernels.batch import Batch, Span
from engine.kernels.cuda.backend import CudaBackend
from engine.kernels.interface import Adjustment, Draw
from engine.messages import GeneratorModel
from engine.models.interface import LanguageModel
from engine.startup.components import Models
from engine.startup.planning import MemoryPlan, drawn_rows
from engine.token_lists import TokenBias


def warm_up(
    settings: Settings, generator: GeneratorModel, models: Models, plan: MemoryPlan, backend: CudaBackend
) -> None:
    """Warms up the models. What torch holds cached afterwards is the memory that the widest step needs."""
    # The target goes last, since capturing a graph frees the memory that an earlier step left cached.
    if generator.draft and models.draft:
        spec = generator.draft.spec
        _profile(settings, models.draft, generator.drawable(spec), plan, backend, spec.generic is None)
    spec = generator.spec
    _profile(settings, models.target.last, generator.drawable(spec), plan, backend, spec.generic is None)


def _profile(
    settings: Settings, model: LanguageModel, vocabulary: int, plan: MemoryPlan, backend: CudaBackend, graphs: bool
) -> None:
    """Captures every graph, and then takes the widest step. All of it reads and writes one scratch block."""
    storage = SlabStorage(plan.layout.block_bytes, device=backend.torch_device)
    if not storage.grow(1, insist=True):
        raise torch.OutOfMemoryError

    def batch(widths: list[int]) -> Batch:
        kinds = [group.kind for group in plan.layout.groups]
        return Batch([Span([0] * width, 0, [_scratch(kind, width) for kind in kinds]) for width in widths], storage)

    if graphs:
        for size in reversed(backend.buckets):  # the smaller reuse the memory of the larger
            decodes = batch([1] * size)
            hidden = model.forward(decodes, list(range(size)))
            if model.draft_head:
                model.draft_head.forward(decodes, hidden)
    tokens = settings.max_num_batched_tokens
    width = min(tokens, plan.max_model_len)
    widest = batch([min(width, tokens - first) for first in range(0, tokens, width)])
    logits = model.logits(model.forward(widest, list(range(tokens)))[: drawn_rows(settings)])
    penalty = Adjustment(None, TokenBias(), penalized=np.zeros(1, np.int64), repetition=1.1, less=np.zeros(1))
    adjusted = Draw(row=0, temperature=1.0, top_k=2, top_p=0.9, min_p=0.0, key=0, adjustment=penalty, logprobs=1)
    backend.draw(logits, vocabulary, [adjusted._replace(row=row) for row in range(len(logits))])
    greedy = Draw(row=0, temperature=0.0, top_k=0, top_p=1.0, min_p=0.0, key=0)
    backend.draw(logits, vocabulary, [greedy])  # plain rows compile a kernel of their own


def _scratch(kind: LayerKind, width: int) -> TableView:
    """A table for a new sequence of `width` tokens, whose every block is block 0."""
    if isinstance(kind, RollingKind):
        return RollingState(block=0, width=kind.width, start=0, tokens=0, base=0, snapshot=None)
    if isinstance(kind, RecurrentKind):
        return RecurrentState(start=0, base=0, kept=(KeptState(width, (0,) * kind.blocks),))
    return BlockList(first=0, blocks=[0] * blocks_for(width))
