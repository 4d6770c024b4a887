"""The memory of a worker that only embeds or reranks, and so has no KV cache. Needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cache.layout import BLOCK_TOKENS
from config.machine import FreeMemory
from config.settings import Settings
from engine.kernels.gpu import Gpu
from engine.models.encoder_spec import EncoderSpec
from engine.startup.device_plan import PROCESS_BYTES, deciding_bound, device_name, memory_bounds
from engine.startup.token_budget import step_tokens


@dataclass(frozen=True, kw_only=True)
class EncoderPlan:
    """The memory that embedding and reranking models take. It answers as a `MemoryPlan` does, as far as it can."""

    bounds: dict[str, int]  # on the memory, in bytes by cause
    parts: dict[str, int]
    max_model_len: int
    step_tokens: int  # of one piece of the inputs
    gpu: Gpu | None  # whose memory this is

    @property
    def available_bytes(self) -> int:
        return min(self.bounds.values())

    @property
    def cause(self) -> str:
        return deciding_bound(self.bounds)

    @property
    def room_tokens(self) -> int:
        """The longest input if the models fit in the available memory, and otherwise 0."""
        return self.max_model_len if self.parts_bytes <= self.available_bytes else 0

    @property
    def parts_bytes(self) -> int:
        return sum(self.parts.values())

    def cache_fields(self) -> dict[str, Any]:
        """The fields that describe a KV cache, here one of no size."""
        sizes = "budget_bytes", "reserve_bytes", "block_bytes", "state_bytes", "blocks", "slab_blocks"
        return {"directive": "bytes", "block_tokens": BLOCK_TOKENS} | dict.fromkeys(sizes, 0)

    def memory_fields(self) -> dict[str, Any]:
        return {"available_bytes": self.available_bytes, "parts": self.parts}


def plan_encoders(
    settings: Settings, encoders: Sequence[EncoderSpec], free: FreeMemory, gpu: Gpu | None = None
) -> EncoderPlan:
    """Plans the memory of these models on the GPU or, without one, on the CPU."""
    tokens = step_tokens(settings, gpu=None)  # on a GPU too, since a piece's inputs are padded to its longest
    parts = {name: size for each in encoders for name, size in each.memory(tokens).items()}
    bounds = memory_bounds(settings, device_name(gpu), gpu or free)
    parts["headroom"] = PROCESS_BYTES  # on a GPU, for the process's context and its kernels
    return EncoderPlan(bounds=bounds, parts=parts, max_model_len=encoders[0].max_tokens, step_tokens=tokens, gpu=gpu)
