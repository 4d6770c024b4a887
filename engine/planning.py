"""Decides where the memory goes, before any weights are loaded, and on a GPU again after. Needs no torch.

The worker, its log and `octavo plan` all read the one `MemoryPlan`, so they cannot disagree.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

import structlog

from cache.budget import Budget, SlabSize, resolve_budget, resolve_slab
from cache.layout import BLOCK_TOKENS, CacheLayout, Places, blocks_for, lay_out
from config.errors import StartupError
from config.settings import Settings, accepted, variable
from config.sizes import format_size
from engine.embedding.spec import EncoderSpec
from engine.kernels import workspace
from engine.kernels.cuda import workspace as cuda_workspace
from engine.messages import Gpu
from engine.models.deepseek.shape import gathering_bytes
from engine.models.precision import Precision
from engine.models.spec import ModelSpec
from engine.speculation.pace import most_drafts

SCORED_ROWS = 64  # of a prompt's logits at a time
_PROCESS_BYTES = 640 * 2**20  # the interpreters and libraries of both processes
_HEADROOM_DIVISOR = 20
_GROWTH_MARGIN_BYTES = 256 * 2**20  # stays free when a pool that has to ask grows


@dataclass(frozen=True)
class Part:
    name: str
    bytes: int


@dataclass(frozen=True)
class Notice:
    """A warning, as it is logged."""

    event: str
    message: str
    fields: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    precision: Precision
    layout: CacheLayout
    places: tuple[Places, ...]  # of the model, and then of any draft model
    available_bytes: int
    memory_limit: int | None
    parts: tuple[Part, ...]  # all that lies outside the cache's budget
    budget: Budget
    slab: SlabSize
    slab_setting: str | None
    wanted_model_len: int
    max_model_len: int
    gpu: Gpu | None = None  # whose memory this is

    @property
    def blocks(self) -> int | None:
        """None is unbounded."""
        return self.budget.blocks

    @property
    def slab_blocks(self) -> int:
        return self.slab.blocks

    @property
    def reserve_bytes(self) -> int:
        return self.budget.reserve_bytes

    @property
    def parts_bytes(self) -> int:
        return sum(part.bytes for part in self.parts)

    @property
    def tokens(self) -> int | None:
        """How many tokens a bounded pool holds, in sequences of the full context."""
        if self.blocks is None:
            return None
        return (
            self.blocks * blocks_for(self.max_model_len) // self.layout.peak_blocks(self.max_model_len) * BLOCK_TOKENS
        )

    @property
    def sequences(self) -> int | None:
        """How many sequences of the full context a bounded pool holds."""
        return None if self.blocks is None else self.blocks // self.layout.peak_blocks(self.max_model_len)

    def cache_fields(self) -> dict[str, Any]:
        """The fields of the kv_cache_ready event."""
        return {
            "directive": self.budget.directive,
            "budget_bytes": self.budget.budget_bytes,
            "reserve_bytes": self.reserve_bytes,
            "block_bytes": self.layout.block_bytes,
            "block_tokens": BLOCK_TOKENS,
            "blocks": self.blocks,
            "slab_blocks": self.slab_blocks,
        }

    def memory_fields(self) -> dict[str, Any]:
        return {"available_bytes": self.available_bytes, "parts": {part.name: part.bytes for part in self.parts}}

    def may_grow(self, committed_bytes: int, more_bytes: int, free_bytes: int) -> bool:
        """Whether a pool that holds `committed_bytes` may take more, with `free_bytes` free just now."""
        total = self.parts_bytes + self.reserve_bytes + committed_bytes + more_bytes
        within_limit = self.blocks is not None or self.memory_limit is None or total <= self.memory_limit
        return within_limit and more_bytes + _GROWTH_MARGIN_BYTES <= free_bytes


def plan_memory(
    settings: Settings,
    spec: ModelSpec,
    lanes: int,
    free_bytes: int,
    draft: ModelSpec | None = None,
    encoder: EncoderSpec | None = None,
    gpu: Gpu | None = None,
) -> MemoryPlan:
    """`lanes` is the device's parallelism, and `free_bytes` its memory before the weights are loaded."""
    wanted = spec.resolve_context(settings.max_model_len)
    if draft is not None and wanted > draft.context:
        raise StartupError(
            f"The draft model's context is only {draft.context} tokens. Set max-model-len to that or less."
        )
    models = {"weights": spec} | ({} if draft is None else {"draft weights": draft})
    rollback = most_drafts(settings)
    kinds = [m.layer_kinds(m.resolve_precision(settings), rollback) for m in models.values()]
    layout = lay_out([kind for own in kinds for kind in own], wanted, settings.max_num_batched_tokens)
    every_place = map(layout.layer, count())
    available = free_bytes if settings.memory_limit is None else min(free_bytes, settings.memory_limit)
    reserve_bytes = workspace.reserve_bytes if gpu is None else cuda_workspace.reserve_bytes
    reserve = max(reserve_bytes(lanes, m.heads, m.kv_heads, m.head_size) for m in models.values())
    weights = [Part(name, m.weight_bytes(m.resolve_precision(settings))) for name, m in models.items()]
    activations = _activation_bytes(settings, spec) + max(gathering_bytes(m, wanted) for m in models.values())
    if gpu is not None and gpu.profiled_free_bytes is not None:
        # All that went besides the weights and the reserve. Never less than the estimate, so that the context cannot
        # outgrow the one that the model was loaded for.
        loaded = sum(part.bytes for part in weights) + (encoder.weight_bytes if encoder else 0)
        activations = max(activations, free_bytes - gpu.profiled_free_bytes - loaded - reserve)
    parts = (
        *weights,
        Part("activations", activations),
        *_encoder_parts(settings, encoder),
        Part("headroom", (_PROCESS_BYTES if gpu is None else _GROWTH_MARGIN_BYTES) + available // _HEADROOM_DIVISOR),
    )
    room = available - sum(part.bytes for part in parts)
    budget = resolve_budget(settings.kv_cache_budget, room, reserve, layout)
    length = wanted if budget.blocks is None else layout.longest_sequence(budget.blocks, wanted)
    slab = resolve_slab(settings.paged_slab_blocks, layout, length, settings.max_num_seqs, budget.blocks)
    # The system would refuse such a slab, and so every request would fail.
    first_slab = min(slab.blocks, budget.blocks or slab.blocks) * layout.block_bytes
    left = max(0, free_bytes - sum(part.bytes for part in parts if part.name.endswith("weights")))
    if slab.origin == "set" and first_slab > left:
        raise StartupError(
            f"paged-slab-blocks is {settings.paged_slab_blocks}, which makes a slab of {format_size(first_slab)}, "
            f"but only {format_size(left)} of memory is free beside the weights."
        )
    return MemoryPlan(
        precision=spec.resolve_precision(settings),
        layout=layout,
        places=tuple([next(every_place) for _ in own] for own in kinds),
        available_bytes=available,
        memory_limit=settings.memory_limit,
        parts=parts,
        budget=budget,
        slab=slab,
        slab_setting=settings.paged_slab_blocks,
        wanted_model_len=wanted,
        max_model_len=length,
        gpu=gpu,
    )


def drawn_rows(settings: Settings) -> int:
    """The most rows that one step draws from: every sequence with its longest draft."""
    return min(settings.max_num_seqs * (1 + most_drafts(settings)), settings.max_num_batched_tokens)


def log_plan(plan: MemoryPlan) -> None:
    log_warnings(plan)
    size = "is unbounded"
    if plan.blocks is not None:
        size = f"holds up to {plan.blocks} blocks ({format_size(plan.blocks * plan.layout.block_bytes)})"
    message = f"The KV cache {size}, committed in slabs of {plan.slab_blocks} blocks of {BLOCK_TOKENS} tokens."
    structlog.get_logger().info("kv_cache_ready", message=message, **plan.cache_fields())


def log_warnings(plan: MemoryPlan) -> None:
    for notice in _warnings(plan):
        structlog.get_logger().warning(notice.event, message=notice.message, **notice.fields)


def _activation_bytes(settings: Settings, spec: ModelSpec) -> int:
    """One layer's float32 rows for the widest step, which all layers reuse, and the logits."""
    attention = 2 * (spec.heads + spec.kv_heads) * spec.head_size
    row = 3 * spec.streams * spec.hidden_size + attention + 3 * spec.intermediate_size
    return 4 * (settings.max_num_batched_tokens * row + (drawn_rows(settings) + SCORED_ROWS) * spec.vocab_size)


def _encoder_parts(settings: Settings, encoder: EncoderSpec | None) -> Iterator[Part]:
    if encoder is not None:
        yield Part("embedding weights", encoder.weight_bytes)
        yield Part("embedding activations", encoder.activation_bytes(settings.max_num_batched_tokens))


def _warnings(plan: MemoryPlan) -> Iterator[Notice]:
    budget = plan.budget
    room = max(0, plan.available_bytes - plan.parts_bytes)
    if budget.zero_blocks:
        yield _no_room(plan) if budget.directive == "auto" else _budget_too_small(budget)
    elif budget.budget_bytes is not None and budget.budget_bytes > room:
        yield Notice(
            "kv_budget_exceeds_memory",
            f"The KV cache budget of {format_size(budget.budget_bytes)} is more than the {format_size(room)} that the "
            "model leaves available. It is used as given, so the server may run out of memory as the cache fills.",
            {"budget_bytes": budget.budget_bytes, "room_bytes": room},
        )
    if plan.max_model_len < plan.wanted_model_len:
        needed = budget.reserve_bytes + plan.layout.peak_blocks(plan.wanted_model_len) * plan.layout.block_bytes
        yield Notice(
            "max_model_len_capped",
            f"The context is capped at {plan.max_model_len} tokens, the most that the KV cache can hold. "
            f"{plan.wanted_model_len} tokens need a kv-cache-budget of {needed} bytes.",
            {"requested": plan.wanted_model_len, "max_model_len": plan.max_model_len, "needed_budget_bytes": needed},
        )
    if plan.slab.origin == "malformed":
        name = variable("paged_slab_blocks")
        yield Notice(
            "setting_ignored",
            f"Ignoring {name}={plan.slab_setting!r}, which is not {accepted('paged_slab_blocks')}; "
            f"using the derived size of {plan.slab_blocks} blocks.",
            {"setting": name, "value": plan.slab_setting, "using": plan.slab_blocks},
        )


def _budget_too_small(budget: Budget) -> Notice:
    return Notice(
        "kv_budget_zero_blocks",
        f"The KV cache budget gives zero blocks: {budget.budget_bytes} bytes were requested, {budget.reserve_bytes} "
        f"are reserved for attention's workspace, and the minimum usable budget is {budget.minimum_bytes}. "
        "The cache is unbounded instead.",
        {
            "directive": budget.directive,
            "budget_bytes": budget.budget_bytes,
            "reserve_bytes": budget.reserve_bytes,
            "minimum_budget_bytes": budget.minimum_bytes,
        },
    )


def _no_room(plan: MemoryPlan) -> Notice:
    parts = ", ".join(f"{part.name} {format_size(part.bytes)}" for part in plan.parts)
    return Notice(
        "kv_budget_zero_blocks",
        f"The model leaves no room for a KV cache: it needs {format_size(plan.parts_bytes)} ({parts}) and "
        f"{format_size(plan.available_bytes)} of memory is available. The cache is unbounded instead.",
        {"directive": plan.budget.directive, "model_bytes": plan.parts_bytes, "available_bytes": plan.available_bytes},
    )
