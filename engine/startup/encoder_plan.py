"""The memory of a worker that only embeds or reranks, and so has no KV cache. Needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cache.layout import BLOCK_TOKENS
from config.errors import StartupError
from config.settings import Settings
from engine.models.encoder_spec import EncoderSpec
from engine.startup.planning import PROCESS_BYTES


@dataclass(frozen=True)
class EncoderPlan:
    """The memory that embedding and reranking models take. It answers as a `MemoryPlan` does, as far as it can."""

    available_bytes: int
    parts: dict[str, int]
    max_model_len: int

    @property
    def parts_bytes(self) -> int:
        return sum(self.parts.values())

    def cache_fields(self) -> dict[str, Any]:
        """The fields that describe a KV cache, here one of no size."""
        sizes = "budget_bytes", "reserve_bytes", "block_bytes", "state_bytes", "blocks", "slab_blocks"
        return {"directive": "bytes", "block_tokens": BLOCK_TOKENS} | dict.fromkeys(sizes, 0)

    def memory_fields(self) -> dict[str, Any]:
        return {"available_bytes": self.available_bytes, "parts": self.parts}


def plan_encoders(settings: Settings, encoders: Sequence[EncoderSpec], free_bytes: int) -> EncoderPlan:
    """Plans the memory of these models on the CPU."""
    if settings.device == "cuda":
        raise StartupError("device is cuda, but an embedding or reranking model runs alone only on the CPU.")
    parts = {name: size for each in encoders for name, size in each.memory(settings.max_num_batched_tokens).items()}
    available = free_bytes if settings.memory_limit is None else min(free_bytes, settings.memory_limit)
    return EncoderPlan(available, parts | {"headroom": PROCESS_BYTES}, encoders[0].max_tokens)
