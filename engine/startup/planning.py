"""Decides where the memory goes, before any weights are loaded, and on a GPU again after. Needs no torch.

The worker, its log and `octavo plan` all read the one `MemoryPlan`, so they cannot disagree.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

from cache.budget import Budget, SlabSize, resolve_budget, resolve_slab
from cache.layout import BLOCK_TOKENS, CacheLayout, Places, blocks_for, lay_out
from config.errors import StartupError
from config.settings import Settings
from config.sizes import format_size
from engine.execution.step import SCORED_ROWS
from engine.kernels import cpu, cuda, reference
from engine.kernels.abilities import Abilities
from engine.kernels.gpu import Gpu
from engine.models.draft_head_spec import draft_head_bytes
from engine.models.encoder_spec import EncoderSpec
from engine.models.parameter_count import weight_bytes
from engine.models.precision import DTYPE_BYTES, Precision
from engine.models.spec import ModelSpec
from engine.speculation.pace import most_drafts

PROCESS_BYTES = 640 * 2**20  # the interpreters and libraries of both processes
_HEADROOM_DIVISOR = 20
_GROWTH_MARGIN_BYTES = 256 * 2**20  # stays free when a pool that has to ask grows


@dataclass(frozen=True)
class MemoryUse:
    name: str
    bytes: int


@dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    precision: Precision
    layout: CacheLayout
    places: tuple[Places, ...]  # of the model, and then of any draft model
    bounds: dict[str, int]  # on the memory, in bytes by cause, as `memory_advice` names them
    memory_limit: int | None
    parts: tuple[MemoryUse, ...]  # all that lies outside the cache's budget
    savings: dict[str, int]  # of each quantization that could be asked for instead
    budget: Budget
    slab: SlabSize
    slab_setting: str | None
    wanted_model_len: int
    max_model_len: int
    share_is_elastic: bool  # among several models, it is sure only of a short context: no setting asks for more
    gpu: Gpu | None = None  # whose memory this is

    @property
    def available_bytes(self) -> int:
        return min(self.bounds.values())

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

    def budget_for(self, tokens: int) -> int:
        """The least that holds one sequence of this length."""
        return self.reserve_bytes + self.layout.peak_blocks(tokens) * self.layout.block_bytes

    def memory_for(self, tokens: int) -> int:
        """What must be available for `auto` to give that budget."""
        return self.memory_with(self.budget_for(tokens))

    def memory_with(self, budget_bytes: int) -> int:
        """The headroom grows with it."""
        fixed = self.parts_bytes - self.available_bytes // _HEADROOM_DIVISOR + budget_bytes
        return -(-fixed * _HEADROOM_DIVISOR // (_HEADROOM_DIVISOR - 1))

    def cache_fields(self) -> dict[str, Any]:
        """The fields of the kv_cache_ready event."""
        return {
            "directive": self.budget.directive,
            "budget_bytes": self.budget.budget_bytes,
            "reserve_bytes": self.reserve_bytes,
            "block_bytes": self.layout.block_bytes,
            "block_tokens": BLOCK_TOKENS,
            "state_bytes": self.layout.state_bytes,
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
    encoders: Sequence[EncoderSpec] = (),
    gpu: Gpu | None = None,
    cgroup_bytes: int | None = None,
) -> MemoryPlan:
    """`lanes` is the device's parallelism, and `free_bytes` its memory before the weights are loaded.

    `cgroup_bytes` is what a container's limit leaves of the host's memory.
    """
    wanted = wanted_context(settings, spec, draft)
    models = {"weights": spec} | ({} if draft is None else {"draft weights": draft})
    rollback = most_drafts(settings)
    kinds = [m.layer_kinds(m.resolve_precision(settings), rollback) for m in models.values()]
    widest = max(settings.max_num_batched_tokens, _whole_image_tokens(spec))
    layout = lay_out([kind for own in kinds for kind in own], wanted, widest)
    every_place = map(layout.layer, count())
    bounds = _memory_bounds(settings, free_bytes, cgroup_bytes, gpu)
    available = min(bounds.values())
    reserve_bytes = (cuda if gpu else cpu).ABILITIES.reserve_bytes  # the CPU's also with the reference back end
    heads = {(each.heads, each.kv_heads, each.head_size) for m in models.values() for each in m.attentions}
    reserve = max((reserve_bytes(lanes, *shape) for shape in heads), default=0)
    keeps = abilities_of(settings, gpu).keeps_quantized
    weights = [MemoryUse(name, weight_bytes(m, m.resolve_precision(settings), keeps)) for name, m in models.items()]
    if spec.head_in_use:
        weights.append(MemoryUse("MTP head weights", draft_head_bytes(spec, spec.resolve_precision(settings), keeps)))
    if spec.adapters:
        parameters = sum(adapter.parameters for adapter in spec.adapters)
        weights.append(MemoryUse("adapter weights", parameters * DTYPE_BYTES[spec.resolve_precision(settings).dtype]))
    scratch = max(kind.scratch_bytes(wanted) for m in models.values() for kind in m.kinds)
    activations = _activation_bytes(settings, spec) + scratch
    if gpu is not None and gpu.profiled_free_bytes is not None:
        # All that went besides the weights and the reserve. Never less than the estimate, so that the context cannot
        # outgrow the one that the model was loaded for.
        loaded = sum(part.bytes for part in (*weights, *islice(_vision_parts(settings, spec), 1)))
        loaded += sum(each.weight_bytes for each in encoders)
        activations = max(activations, free_bytes - gpu.profiled_free_bytes - loaded - reserve)
    parts = (
        *weights,
        MemoryUse("activations", activations),
        *_vision_parts(settings, spec),
        *_encoder_parts(settings, encoders),
        _headroom(available, gpu),
    )
    room = available - sum(part.bytes for part in parts)
    budget = resolve_budget(settings.kv_cache_budget, room, reserve, layout)
    length = wanted if budget.blocks is None else layout.longest_sequence(budget.blocks, wanted)
    slab = resolve_slab(settings.paged_slab_blocks, layout, length, settings.max_num_seqs, budget.blocks)
    # The system would refuse such a slab, and so every request would fail.
    first_slab = min(slab.blocks, budget.blocks or slab.blocks) * layout.block_bytes
    usable = min(free_bytes, bounds.get("cgroup", free_bytes))
    left = max(0, usable - sum(part.bytes for part in parts if part.name.endswith("weights")))
    if slab.origin == "set" and first_slab > left:
        raise StartupError(
            f"paged-slab-blocks is {settings.paged_slab_blocks}, which makes a slab of {format_size(first_slab)}, "
            f"but only {format_size(left)} of memory is free beside the weights."
        )
    return MemoryPlan(
        precision=spec.resolve_precision(settings),
        layout=layout,
        places=tuple([next(every_place) for _ in own] for own in kinds),
        bounds=bounds,
        memory_limit=settings.memory_limit,
        parts=parts,
        savings=_savings(settings, list(models.values())) if abilities_of(settings, gpu).quantizes else {},
        budget=budget,
        slab=slab,
        slab_setting=settings.paged_slab_blocks,
        wanted_model_len=wanted,
        max_model_len=length,
        share_is_elastic=settings.max_model_len is None and settings.kv_cache_budget == "auto",
        gpu=gpu,
    )


def _memory_bounds(settings: Settings, free_bytes: int, cgroup_bytes: int | None, gpu: Gpu | None) -> dict[str, int]:
    bounds = {"gpu" if gpu else "host": free_bytes}
    if cgroup_bytes is not None:
        bounds["cgroup"] = cgroup_bytes
    if gpu and gpu.total_bytes and settings.gpu_memory_utilization:
        bounds["gpu_memory_utilization"] = int(gpu.total_bytes * settings.gpu_memory_utilization)
    # A model's share brings along the bounds under which it was given, and free memory may have changed since.
    for cause, size in settings.memory_bounds.items():
        bounds[cause] = min(size, bounds.get(cause, size))
    return bounds


def abilities_of(settings: Settings, gpu: Gpu | None) -> Abilities:
    return cuda.ABILITIES if gpu else reference.ABILITIES if settings.kernels == "reference" else cpu.ABILITIES


def wanted_context(settings: Settings, spec: ModelSpec, draft: ModelSpec | None) -> int:
    wanted = spec.resolve_context(settings.max_model_len)
    if draft is not None and wanted > draft.context:
        raise StartupError(
            f"The draft model's context is only {draft.context} tokens. Set max-model-len to that or less."
        )
    return wanted


def drawn_rows(settings: Settings) -> int:
    """The most rows that one step draws from: every sequence with its longest draft."""
    return min(settings.max_num_seqs * (1 + most_drafts(settings)), settings.max_num_batched_tokens)


def _activation_bytes(settings: Settings, spec: ModelSpec) -> int:
    """One layer's float32 rows for the widest step, which all layers reuse, and the logits."""
    hidden = spec.hidden_size
    residuals = 3 + 4 * spec.drafts_itself  # the head's input is put together from several copies
    row = residuals * spec.streams * hidden + max(
        sum(kind.row_floats(hidden) for kind in layer.kinds.values()) for layer in spec.layers
    )
    row += (spec.vision.layers - 1) * hidden if spec.vision else 0
    return 4 * (
        (settings.max_num_batched_tokens + _whole_image_tokens(spec)) * row
        + (drawn_rows(settings) + SCORED_ROWS) * spec.vocab_size
    )


def _savings(settings: Settings, models: list[ModelSpec]) -> dict[str, int]:
    def size(quantization: str | None) -> int:
        changed = settings.model_copy(update={"quantization": quantization})
        held = [(model, model.resolve_precision(changed)) for model in models]
        return sum(weight_bytes(*each) + draft_head_bytes(*each) for each in held)

    return {name: saved for name in ("int8", "int4") if (saved := size(settings.quantization) - size(name)) > 0}


def _whole_image_tokens(spec: ModelSpec) -> int:
    """By which a step may exceed its budget."""
    return spec.vision.most_tokens if spec.vision and spec.vision.together else 0


def _vision_parts(settings: Settings, spec: ModelSpec) -> Iterator[MemoryUse]:
    if vision := spec.vision:
        matrices = vision.matrix_weights * DTYPE_BYTES[spec.resolve_precision(settings).dtype]
        yield MemoryUse("vision weights", matrices + 4 * vision.other_weights)
        # Decoding a picture takes a few copies of it, in the worker and in the front end.
        yield MemoryUse("vision activations", max(vision.activation_bytes, 16 * settings.max_image_pixels))
        yield MemoryUse("image features", vision.feature_bytes(spec.hidden_size))


def _headroom(available: int, gpu: Gpu | None) -> MemoryUse:
    return MemoryUse("headroom", (_GROWTH_MARGIN_BYTES if gpu else PROCESS_BYTES) + available // _HEADROOM_DIVISOR)


def _encoder_parts(settings: Settings, encoders: Sequence[EncoderSpec]) -> Iterator[MemoryUse]:
    for encoder in encoders:
        yield from (MemoryUse(*part) for part in encoder.memory(settings.max_num_batched_tokens).items())
