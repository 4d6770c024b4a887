"""One device's part of a memory plan: what bounds its memory, what lies in it, and its budget. Needs no torch."""

import sys
from dataclasses import dataclass
from typing import Any

from cache.budget import Budget
from cache.layout import CacheLayout
from config.machine import FreeMemory
from config.settings import Settings
from engine.kernels.gpu import Gpu
from engine.startup.expert_streaming import ExpertStreaming

PROCESS_BYTES = 640 * 2**20  # the interpreters and libraries of both processes
_HEADROOM_DIVISOR = 20
_GROWTH_MARGIN_BYTES = 256 * 2**20  # stays free when a pool that has to ask grows


@dataclass(frozen=True)
class MemoryUse:
    """One named part of the memory that lies outside the cache's budget."""

    name: str
    bytes: int


@dataclass(frozen=True, kw_only=True)
class DevicePlan:
    """What one GPU's or one host's memory holds. A host that has only experts has no stage and no cache."""

    name: str  # as `device_name` gives it
    node: str | None  # the Ray node that has it, or None without Ray
    gpu: Gpu | None
    stages: tuple[int, ...]  # the places in the placement of those that run here
    hosted_stages: tuple[int, ...]  # of a host, those of all stages on its machine, its GPUs' too
    bounds: dict[str, int]  # on the memory, in bytes by cause, as `memory_advice` names them
    memory_limit: int | None  # the least of those bounds that come from `memory-limit`
    parts: tuple[MemoryUse, ...]  # all that lies outside the cache's budget
    layout: CacheLayout  # whose blocks are those of this device's stages together
    budget: Budget  # whose blocks are those that this device alone would allow
    streaming: ExpertStreaming | None = None  # of a host that cannot hold all its experts
    maps_weights: bool = False  # from the weight cache

    @property
    def available_bytes(self) -> int:
        return min(self.bounds.values())

    @property
    def cause(self) -> str:
        return deciding_bound(self.bounds)

    @property
    def parts_bytes(self) -> int:
        return sum(part.bytes for part in self.parts)

    @property
    def weight_bytes(self) -> int:
        return sum(part.bytes for part in self.parts if part.name.endswith("weights"))

    @property
    def room_bytes(self) -> int:
        """What the parts leave of the available memory. It is negative if they do not fit."""
        return self.available_bytes - self.parts_bytes

    @property
    def block_bytes(self) -> int:
        return self.layout.block_bytes

    @property
    def reserve_bytes(self) -> int:
        return self.budget.reserve_bytes

    @property
    def least_bytes(self) -> int:
        """The memory that the model takes here with the smallest cache."""
        return self.parts_bytes + self.budget.minimum_bytes

    @property
    def room_blocks(self) -> int:
        """How many blocks the available memory has room for, whatever the budget says. It can be negative."""
        if not self.stages:
            return sys.maxsize if self.room_bytes >= 0 else -1
        return (self.room_bytes - self.reserve_bytes) // self.block_bytes

    def room_tokens(self, limit: int) -> int:
        """The longest context, up to `limit`, that the available memory has room for, or 0."""
        return self.layout.longest_sequence(self.room_blocks, limit)

    def budget_for(self, tokens: int) -> int:
        """The least budget that holds one sequence of this length."""
        return self.reserve_bytes + self.layout.peak_blocks(tokens) * self.block_bytes

    def memory_for(self, tokens: int) -> int:
        """The memory that must be available for `auto` to hold one sequence of this length."""
        return self.memory_with(self.budget_for(tokens))

    def memory_with(self, budget_bytes: int) -> int:
        """The memory that must be available for `auto` to give this budget. The headroom grows with it."""
        fixed = self.parts_bytes - self.available_bytes // _HEADROOM_DIVISOR + budget_bytes
        return -(-fixed * _HEADROOM_DIVISOR // (_HEADROOM_DIVISOR - 1))

    def fields(self) -> dict[str, Any]:
        """Its entry among a placement's `devices`, as the log, `octavo plan` and the statistics show it."""
        return {
            "name": self.name,
            "card": self.gpu.name if self.gpu else None,
            "available_bytes": self.available_bytes,
            "cause": self.cause,
            "parts": {part.name: part.bytes for part in self.parts},
            "budget_bytes": self.budget.budget_bytes,
            "reserve_bytes": self.reserve_bytes,
            "block_bytes": self.block_bytes,
            "blocks": 0 if self.budget.zero_blocks else self.budget.blocks,
        }

    def may_grow(self, committed_bytes: int, more_bytes: int, free_bytes: int, is_bounded: bool) -> bool:
        """Whether a pool that holds `committed_bytes` here may take more, with `free_bytes` free just now."""
        total = self.parts_bytes + self.reserve_bytes + committed_bytes + more_bytes
        within_limit = is_bounded or self.memory_limit is None or total <= self.memory_limit
        if self.maps_weights and not is_bounded and self.least_bytes <= self.available_bytes:
            # Mapped weights are page cache, which counts as free, and so do the experts' slots until they are filled.
            within_limit = total <= self.available_bytes
        return within_limit and more_bytes + _GROWTH_MARGIN_BYTES <= free_bytes


def device_name(gpu: Gpu | None, node: str | None = None) -> str:
    """What messages and shares call a GPU or, without one, a host: cuda:1, cpu, or cpu on 10.0.0.2."""
    name = f"cuda:{gpu.index}" if gpu else "cpu"
    return name if node is None else f"{name} on {node}"


def memory_bounds(settings: Settings, name: str, memory: Gpu | FreeMemory) -> dict[str, int]:
    """Every bound on the memory of the GPU or the host that has this name, in bytes by its cause."""
    if isinstance(memory, Gpu):
        bounds = {"gpu": memory.free_bytes}
        if memory.total_bytes and settings.gpu_memory_utilization:
            bounds["gpu_memory_utilization"] = int(memory.total_bytes * settings.gpu_memory_utilization)
    else:
        bounds = {"host": memory.host}
        if memory.cgroup is not None:
            bounds["cgroup"] = memory.cgroup
    # A model's share brings along the bounds under which it was given, and free memory may have changed since.
    for cause, size in settings.memory_bounds(name).items():
        bounds[cause] = min(size, bounds.get(cause, size))
    return bounds


def deciding_bound(bounds: dict[str, int]) -> str:
    """The cause of the least bound. Of equal ones it is the first, from which the others followed."""
    return min(bounds, key=bounds.__getitem__)


def headroom(available: int, gpu: Gpu | None, processes: int = 1) -> MemoryUse:
    """What stays unplanned on a GPU or, without one, on a host that runs so many workers or Ray actors."""
    fixed = _GROWTH_MARGIN_BYTES if gpu else processes * PROCESS_BYTES
    return MemoryUse("headroom", fixed + available // _HEADROOM_DIVISOR)
