"""Decides where the memory goes, before any weights are loaded, and on a GPU again after. Needs no torch.

The worker, its log and `octavo plan` all read the one `MemoryPlan`, so they cannot disagree.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import msgspec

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
from engine.startup.placement import Placement, place
from engine.startup.token_budget import step_tokens

PROCESS_BYTES = 640 * 2**20  # the interpreters and libraries of both processes
USEFUL_TOKENS = 4096  # the least context that is worth having, unless the settings ask for less
_HEADROOM_DIVISOR = 20
_GROWTH_MARGIN_BYTES = 256 * 2**20  # stays free when a pool that has to ask grows


@dataclass(frozen=True)
class MemoryUse:
    """One named part of the memory that lies outside the cache's budget."""

    name: str
    bytes: int


@dataclass(frozen=True, kw_only=True)
class StageCache:
    """One stage's part of the cache. It can store every block number, at the size that its own layers need."""

    block_bytes: int
    workspace_bytes: int  # of its attention: its part of the budget's reserve
    places: Places  # of its layers within such a block, and then of any MTP head
    draft_places: Places  # of a draft model, which only the last stage has


@dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    """Where the layers run, what they and everything else take, and the cache that this leaves room for."""

    precision: Precision
    placement: Placement
    step_tokens: int  # the token budget of a step
    layout: CacheLayout  # whose blocks are those of all stages together
    stage_caches: tuple[StageCache, ...]
    bounds: dict[str, int]  # on the memory, in bytes by cause, as `memory_advice` names them
    memory_limit: int | None
    parts: tuple[MemoryUse, ...]  # all that lies outside the cache's budget
    savings: dict[str, int]  # of each quantization that could be asked for instead
    budget: Budget
    slab: SlabSize
    slab_setting: str | None
    wanted_model_len: int
    loaded_model_len: int  # the context that the model is loaded for. Profiling a GPU can only shorten it.
    max_model_len: int
    share_is_elastic: bool  # among several models, it is sure only of a short context: no setting asks for more
    gpu: Gpu | None = None  # whose memory this is

    @property
    def available_bytes(self) -> int:
        return min(self.bounds.values())

    @property
    def blocks(self) -> int | None:
        """How many blocks the pool may hold, or None if it is unbounded."""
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
    def least_bytes(self) -> int:
        """The memory that the model takes with the smallest cache."""
        return self.parts_bytes + self.budget.minimum_bytes

    @property
    def room_tokens(self) -> int:
        """The longest context that the available memory has room for, whatever the budget says, or 0."""
        blocks = (self.available_bytes - self.parts_bytes - self.reserve_bytes) // self.layout.block_bytes
        return self.layout.longest_sequence(blocks, self.wanted_model_len)

    @property
    def tokens(self) -> int | None:
        """How many tokens a bounded pool holds, in sequences of the full context."""
        if self.blocks is None:
            return None
        context_blocks = blocks_for(self.max_model_len)
        return self.blocks * context_blocks // self.layout.peak_blocks(self.max_model_len) * BLOCK_TOKENS

    @property
    def sequences(self) -> int | None:
        """How many sequences of the full context a bounded pool holds."""
        return None if self.blocks is None else self.blocks // self.layout.peak_blocks(self.max_model_len)

    def budget_for(self, tokens: int) -> int:
        """The least budget that holds one sequence of this length."""
        return self.reserve_bytes + self.layout.peak_blocks(tokens) * self.layout.block_bytes

    def memory_for(self, tokens: int) -> int:
        """The memory that must be available for `auto` to hold one sequence of this length."""
        return self.memory_with(self.budget_for(tokens))

    def memory_with(self, budget_bytes: int) -> int:
        """The memory that must be available for `auto` to give this budget. The headroom grows with it."""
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
        """The available memory and its parts, as the worker reports them to the front end."""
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
    """Places the model on the GPU or, without one, on the CPU, and shares out that device's memory.

    `lanes` is the device's parallelism, and `free_bytes` its memory before the weights are loaded. `cgroup_bytes` is
    what a container's limit leaves of the host's memory.
    """
    models = [spec] if draft is None else [spec, draft]
    wanted = wanted_context(settings, spec, draft)
    placement = place(spec, "cuda" if gpu else "cpu")
    tokens = step_tokens(settings, gpu)
    workspace = _workspace_bytes(models, lanes, gpu)
    layout, stage_caches = _plan_cache(settings, spec, draft, placement, wanted, tokens, workspace)
    reserve = sum(cache.workspace_bytes for cache in stage_caches)

    bounds = memory_bounds(settings, free_bytes, cgroup_bytes, gpu)
    available = min(bounds.values())
    weights = _weight_parts(settings, spec, draft, abilities_of(settings, gpu).keeps_quantized)
    scratch = max(kind.scratch_bytes(wanted) for model in models for kind in model.kinds)
    activations = _activation_bytes(settings, spec, tokens) + scratch
    loaded_length = None
    if gpu is not None and gpu.profiled_free_bytes is not None:
        unprofiled = msgspec.structs.replace(gpu, profiled_free_bytes=None)
        loaded_length = plan_memory(settings, spec, lanes, free_bytes, draft, encoders, unprofiled).max_model_len
        # All that went besides the weights and the reserve, and never less than the estimate.
        loaded = sum(part.bytes for part in weights) + _tower_bytes(settings, spec)
        loaded += sum(encoder.weight_bytes for encoder in encoders)
        activations = max(activations, free_bytes - gpu.profiled_free_bytes - loaded - reserve)
    parts = (
        *weights,
        MemoryUse("activations", activations),
        *_vision_parts(settings, spec),
        *_encoder_parts(encoders, tokens),
        _headroom(available, gpu),
    )

    room = available - sum(part.bytes for part in parts)
    budget = resolve_budget(settings.kv_cache_budget, room, reserve, layout)
    longest = loaded_length or wanted
    length = longest if budget.blocks is None else layout.longest_sequence(budget.blocks, longest)
    slab = resolve_slab(settings.paged_slab_blocks, layout, length, settings.max_num_seqs, budget.blocks)
    if slab.origin == "set":
        first_slab_blocks = min(slab.blocks, budget.blocks or slab.blocks)
        usable = min(free_bytes, bounds.get("cgroup", free_bytes))
        _check_slab_fits(settings, first_slab_blocks * layout.block_bytes, usable, parts)
    return MemoryPlan(
        precision=spec.resolve_precision(settings),
        placement=placement,
        step_tokens=tokens,
        layout=layout,
        stage_caches=stage_caches,
        bounds=bounds,
        memory_limit=settings.memory_limit,
        parts=parts,
        savings=_savings(settings, models) if abilities_of(settings, gpu).quantizes else {},
        budget=budget,
        slab=slab,
        slab_setting=settings.paged_slab_blocks,
        wanted_model_len=wanted,
        loaded_model_len=loaded_length or length,
        max_model_len=length,
        share_is_elastic=settings.max_model_len is None and settings.kv_cache_budget == "auto",
        gpu=gpu,
    )


def _plan_cache(
    settings: Settings,
    spec: ModelSpec,
    draft: ModelSpec | None,
    placement: Placement,
    context: int,
    tokens: int,
    workspace: int,
) -> tuple[CacheLayout, tuple[StageCache, ...]]:
    """Lays out the blocks of the model and of any draft model, and then each stage's part of them."""
    precision = spec.resolve_precision(settings)
    rollback = most_drafts(settings)
    own_kinds = spec.layer_kinds(precision, rollback)
    draft_kinds = draft.layer_kinds(draft.resolve_precision(settings), rollback) if draft else []
    layout = lay_out(own_kinds + draft_kinds, context, step_tokens=max(tokens, _whole_image_tokens(spec)))
    if len(placement.stages) > 1:
        layout = layout.interleaved()

    def kept_before(layer: int) -> int:
        """How many of the cache's layers belong to the model's layers before this one."""
        kinds = [kind for each in spec.layers[:layer] for kind in each.kinds.values()]
        return sum(len(kind.cache(spec.hidden_size, precision, rollback)) for kind in kinds)

    # The last stage has all that is left, which includes what an MTP head and a draft model keep.
    firsts = [kept_before(stage.layers.start) for stage in placement.stages]
    caches = []
    for first, end in pairwise([*firsts, len(own_kinds) + len(draft_kinds)]):
        kept = range(first, end)
        part = layout.only(kept)
        cache = StageCache(
            block_bytes=part.block_bytes,
            workspace_bytes=workspace,
            places=[part.layer(index) for index in kept if index < len(own_kinds)],
            draft_places=[part.layer(index) for index in kept if index >= len(own_kinds)],
        )
        caches.append(cache)
    return replace(layout, block_bytes=sum(cache.block_bytes for cache in caches)), tuple(caches)


def _workspace_bytes(models: list[ModelSpec], lanes: int, gpu: Gpu | None) -> int:
    """What split attention allocates in one back end. The reference back end is counted like the CPU's."""
    abilities = cuda.ABILITIES if gpu else cpu.ABILITIES
    shapes = {(each.heads, each.kv_heads, each.head_size) for model in models for each in model.attentions}
    return max((abilities.reserve_bytes(lanes, *shape) for shape in shapes), default=0)


def _weight_parts(
    settings: Settings, spec: ModelSpec, draft: ModelSpec | None, keeps_quantized: bool
) -> list[MemoryUse]:
    """The weights of the model, and of any draft model, MTP head and adapters."""
    precision = spec.resolve_precision(settings)
    parts = [MemoryUse("weights", weight_bytes(spec, precision, keeps_quantized))]
    if draft:
        draft_bytes = weight_bytes(draft, draft.resolve_precision(settings), keeps_quantized)
        parts.append(MemoryUse("draft weights", draft_bytes))
    if spec.head_in_use:
        parts.append(MemoryUse("MTP head weights", draft_head_bytes(spec, precision, keeps_quantized)))
    if spec.adapters:
        parameters = sum(adapter.parameters for adapter in spec.adapters)
        parts.append(MemoryUse("adapter weights", parameters * DTYPE_BYTES[precision.dtype]))
    return parts


def _check_slab_fits(settings: Settings, slab_bytes: int, usable_bytes: int, parts: Sequence[MemoryUse]) -> None:
    """Refuses a slab that does not fit beside the weights. The system would too, and every request would fail."""
    left = max(0, usable_bytes - sum(part.bytes for part in parts if part.name.endswith("weights")))
    if slab_bytes > left:
        raise StartupError(
            f"paged-slab-blocks is {settings.paged_slab_blocks}, which makes a slab of {format_size(slab_bytes)}, "
            f"but only {format_size(left)} of memory is free beside the weights."
        )


def memory_bounds(settings: Settings, free_bytes: int, cgroup_bytes: int | None, gpu: Gpu | None) -> dict[str, int]:
    """Every bound on the memory, in bytes by its cause."""
    bounds = {"gpu" if gpu else "host": free_bytes}
    if cgroup_bytes is not None:
        bounds["cgroup"] = cgroup_bytes
    if gpu and gpu.total_bytes and settings.gpu_memory_utilization:
        bounds["gpu_memory_utilization"] = int(gpu.total_bytes * settings.gpu_memory_utilization)
    # A model's share brings along the bounds under which it was given, and free memory may have changed since.
    for cause, size in settings.memory_bounds("cuda:0" if gpu else "cpu").items():
        bounds[cause] = min(size, bounds.get(cause, size))
    return bounds


def abilities_of(settings: Settings, gpu: Gpu | None) -> Abilities:
    """Those of the back end that the settings ask for on this device."""
    if gpu:
        return cuda.ABILITIES
    return reference.ABILITIES if settings.kernels == "reference" else cpu.ABILITIES


def wanted_context(settings: Settings, spec: ModelSpec, draft: ModelSpec | None) -> int:
    """The context that the settings ask for, before the cache can shorten it."""
    wanted = spec.resolve_context(settings.max_model_len)
    if draft is not None and wanted > draft.context:
        raise StartupError(
            f"The draft model's context is only {draft.context} tokens. Set max-model-len to that or less."
        )
    return wanted


def drawn_rows(settings: Settings, tokens: int) -> int:
    """The most rows that a step of so many tokens draws from: every sequence with its longest draft."""
    return min(settings.max_num_seqs * (1 + most_drafts(settings)), tokens)


def _activation_bytes(settings: Settings, spec: ModelSpec, tokens: int) -> int:
    """One layer's float32 rows for the widest step, which all layers reuse, and the logits."""
    hidden = spec.hidden_size
    residuals = 7 if spec.drafts_itself else 3  # an MTP head's input is put together from several copies
    widest_layer = max(sum(kind.row_floats(hidden) for kind in layer.kinds.values()) for layer in spec.layers)
    row_floats = residuals * spec.streams * hidden + widest_layer
    if spec.vision:
        row_floats += (spec.vision.layers - 1) * hidden
    rows = tokens + _whole_image_tokens(spec)
    logit_floats = (drawn_rows(settings, tokens) + SCORED_ROWS) * spec.vocab_size
    return 4 * (rows * row_floats + logit_floats)


def _savings(settings: Settings, models: list[ModelSpec]) -> dict[str, int]:
    """The bytes that each quantization would save over the present one, for those that save any."""

    def size(quantization: str | None) -> int:
        changed = settings.model_copy(update={"quantization": quantization})
        total = 0
        for model in models:
            precision = model.resolve_precision(changed)
            total += weight_bytes(model, precision) + draft_head_bytes(model, precision)
        return total

    present = size(settings.quantization)
    savings = {name: present - size(name) for name in ("int8", "int4")}
    return {name: saved for name, saved in savings.items() if saved > 0}


def _whole_image_tokens(spec: ModelSpec) -> int:
    """The tokens of the largest image that must be read in one step, by which a step may exceed its budget."""
    return spec.vision.most_tokens if spec.vision and spec.vision.together else 0


def _tower_bytes(settings: Settings, spec: ModelSpec) -> int:
    """The weights of the vision tower, if there is one."""
    if spec.vision is None:
        return 0
    matrices = spec.vision.matrix_weights * DTYPE_BYTES[spec.resolve_precision(settings).dtype]
    return matrices + 4 * spec.vision.other_weights


def _vision_parts(settings: Settings, spec: ModelSpec) -> Iterator[MemoryUse]:
    if vision := spec.vision:
        yield MemoryUse("vision weights", _tower_bytes(settings, spec))
        # Decoding a picture takes a few copies of it, in the worker and in the front end.
        yield MemoryUse("vision activations", max(vision.activation_bytes, 16 * settings.max_image_pixels))
        yield MemoryUse("image features", vision.feature_bytes(spec.hidden_size))


def _headroom(available: int, gpu: Gpu | None) -> MemoryUse:
    fixed = _GROWTH_MARGIN_BYTES if gpu else PROCESS_BYTES
    return MemoryUse("headroom", fixed + available // _HEADROOM_DIVISOR)


def _encoder_parts(encoders: Sequence[EncoderSpec], tokens: int) -> Iterator[MemoryUse]:
    for encoder in encoders:
        for name, size in encoder.memory(tokens).items():
            yield MemoryUse(name, size)
