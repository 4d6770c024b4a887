"""The card's limits, and the time that some kernels take on it."""

import statistics
import time
from collections.abc import Callable
from functools import cached_property

import torch

from benchmarks.gpu.cases import Figures
from engine.kernels.cuda.card import Card, find_cards
from engine.kernels.gpu import NoGpu

Work = Callable[[], object]

_CALLS = 8  # in a graph
_ROUNDS = 5
_FLUSHED_CACHES = 4  # how many times the L2 cache's size is read, to push all else out of it
_HEAD_START_CYCLES = 20_000_000  # about 10 ms, for which the GPU idles while the host queues what is to be timed


def open_card(tiny: bool) -> Card:
    """The first GPU, or for `tiny` shapes perhaps Triton's interpreter."""
    cards = find_cards(may_interpret=tiny)
    if isinstance(cards, NoGpu):
        raise RuntimeError(f"this needs a GPU, but {cards.reason}")
    return cards[0]


def clock_seconds(card: Card, work: Work, rounds: int = _ROUNDS) -> float:
    """The median time of `work` by the host's clock, until the device has finished it."""
    times = []
    for _ in range(rounds):
        card.wait()
        started = time.perf_counter()
        work()
        card.wait()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def _device_seconds(work: Work) -> float:
    """The median time of `work` on the GPU, without the host's part in launching it."""
    work()
    times = []
    for _ in range(_ROUNDS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        torch.cuda._sleep(_HEAD_START_CYCLES)  # type: ignore[no-untyped-call]
        start.record()
        work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3)
    return float(statistics.median(times))


class Meter:
    """Times work on a card, and compares that with the card's limits. Under the interpreter it means nothing."""

    def __init__(self, card: Card) -> None:
        self.card = card

    @cached_property
    def bandwidth(self) -> float:
        """The rated bytes a second, from the memory's clock and the width of its bus."""
        if self.card.interpreted:
            return self.read_rate()
        from triton.testing import get_dram_gbps

        return float(get_dram_gbps(self.card.device.index)) * 1e9

    @cached_property
    def peak(self) -> float:
        """The operations a second that cuBLAS reaches in a large product of random 16-bit floats."""
        size, dtype = (64, torch.float32) if self.card.interpreted else (8192, torch.bfloat16)
        left, right = torch.randn(2, size, size, dtype=dtype, device=self.card.device)
        return 2 * size**3 / self._seconds(lambda: left @ right.T)

    def read_rate(self) -> float:
        """The bytes a second at which a large tensor is summed."""
        data = torch.ones(1 << (16 if self.card.interpreted else 28), device=self.card.device)
        return data.nbytes / self._seconds(data.sum)

    def shares(self, seconds: float, moved_bytes: float, operations: float) -> Figures:
        """The shares of the bandwidth and of the peak, for work that needs at least so many bytes and operations."""
        figures: Figures = {"bandwidth_share": moved_bytes / seconds / self.bandwidth}
        if operations:
            figures["peak_share"] = operations / seconds / self.peak
        return figures

    def cold_seconds(self, replayed: Callable[[int, int], Work]) -> float:
        """The time of one call, in a graph and with nothing of its own in the L2 cache.

        `replayed(flushes, calls)` records so many calls of `flush`, with the call after the first `calls` of them. Two
        recordings that differ only in their calls cancel the flushes, the graph's launch and its inputs.
        """
        if self.card.interpreted:
            return clock_seconds(self.card, replayed(1, 1), rounds=1)
        self.flush()  # its buffer must not be made during a capture
        extra = _device_seconds(replayed(1 + _CALLS, 1 + _CALLS)) - _device_seconds(replayed(1 + _CALLS, 1))
        if extra <= 0:
            raise RuntimeError("more calls took no more time; is something else using the GPU?")
        return extra / _CALLS

    def flush(self) -> None:
        """Fills the L2 cache with other data. It only reads, so that no later kernel pays for writing back."""
        if not self.card.interpreted:
            self._other_data.sum()

    @cached_property
    def _other_data(self) -> torch.Tensor:
        cache_bytes = torch.cuda.get_device_properties(self.card.device).L2_cache_size
        return torch.ones(_FLUSHED_CACHES * cache_bytes // 4, dtype=torch.float32, device=self.card.device)

    def _seconds(self, work: Work) -> float:
        return clock_seconds(self.card, work) if self.card.interpreted else _device_seconds(work)
