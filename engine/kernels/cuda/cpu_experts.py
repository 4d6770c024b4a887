"""A layer's routed experts on the CPU, between two pieces of a GPU's graph.

    GPU    | ..., router, pack | rows out | shared expert |            | result in | add to the residual, ...
    host   |     launch the pieces, wait for the rows     |  experts   |

The CPU chooses the experts from the router's logits, and adds up their results. Only a step's real rows reach it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch

from engine.kernels.cuda.card import Card
from engine.kernels.cuda.host_calls import HostCalls
from engine.kernels.cuda.matrices.routing import weighted_sum
from engine.kernels.cuda.transfer import mark
from engine.kernels.interface import RoutedExperts, StartedExperts

_ALIGNED_FLOATS = 16  # Triton compiles a kernel again for an address with another alignment


class _Buffers:
    """What a step's rows pass through, on their way to the CPU and back."""

    def __init__(self, card: Card, rows: int, width: int, experts: int) -> None:
        floats = _aligned(rows * experts) + rows * width
        pinned = card.device.type == "cuda" and not card.interpreted
        with torch.inference_mode(False):  # or they could be written only in that mode
            self.on_device = torch.zeros(floats, device=card.device)
            self.on_host = torch.zeros(floats, pin_memory=pinned)
            self.results = torch.zeros(rows, width, pin_memory=pinned)
            self.ones = torch.ones(rows, 1, device=card.device)


class RoundTrips:
    """What all the experts share that one back end leaves to the CPU. One layer's rows are under way at a time.

    A buffer is never overwritten too early: the host waits for each layer's rows, and those follow the earlier layer's
    result on one stream.
    """

    def __init__(self, card: Card, host: HostCalls, most_rows: int) -> None:
        """No graph has more than `most_rows`."""
        self.card = card
        self.host = host
        self.computes = True
        self._most_rows = most_rows
        self._buffers: dict[tuple[int, int], _Buffers] = {}

    @contextmanager
    def skipping_the_cpu(self) -> Iterator[None]:
        """Within this, rows make their trip but the experts give zeros. Capturing a graph needs no more than that."""
        self.computes = False
        try:
            yield
        finally:
            self.computes = True

    def buffers(self, rows: int, width: int, experts: int) -> _Buffers:
        """Returns buffers for such a step. The run before a capture makes them, so they lie outside the pool."""
        if rows > self._most_rows:
            return _Buffers(self.card, rows, width, experts)
        if (width, experts) not in self._buffers:
            self._buffers[width, experts] = _Buffers(self.card, self._most_rows, width, experts)
        return self._buffers[width, experts]


class ExpertsOnCpu:
    """One layer's `DistantExperts`, which take and give rows on the GPU and are computed by the CPU's."""

    def __init__(self, trips: RoundTrips, on_cpu: RoutedExperts, count: int) -> None:
        self.on_cpu = on_cpu
        self.count = count
        self._trips = trips

    def __call__(
        self,
        x: torch.Tensor,
        logits: torch.Tensor,
        shared: torch.Tensor | None = None,
        add_to: torch.Tensor | None = None,
    ) -> torch.Tensor:
        trip = _Trip(self._trips, self.on_cpu, x, logits, self.count)
        return trip.finish(shared, add_to, is_sent=False)

    def start(self, x: torch.Tensor, logits: torch.Tensor) -> StartedExperts:
        trip = _Trip(self._trips, self.on_cpu, x, logits, self.count)
        self._trips.host.interrupt(trip.transfers.send, len(x))
        return partial(trip.finish, is_sent=True)


class _Trip:
    """The launches of one round trip, which a graph records."""

    def __init__(
        self, trips: RoundTrips, on_cpu: RoutedExperts, x: torch.Tensor, logits: torch.Tensor, count: int
    ) -> None:
        """Packs the experts' logits and the rows, one after the other, so that one transfer takes both."""
        size, width = x.shape
        buffers = trips.buffers(size, width, count)
        first = _aligned(size * count)
        self.transfers = _Transfers(trips, on_cpu, buffers, count, first)
        self._host = trips.host
        self._logits = logits
        self._ones = buffers.ones[:size]
        self._rows = buffers.on_device[first : first + size * width].view(size, width)
        buffers.on_device[: size * count].view(size, count).copy_(logits[:, :count])
        self._rows.copy_(x)

    def finish(
        self, shared: torch.Tensor | None = None, add_to: torch.Tensor | None = None, *, is_sent: bool
    ) -> torch.Tensor:
        """Returns what `RoutedExperts` do. The results take the place of the real rows, so padding stays NaN."""
        transfers = self.transfers
        self._host.interrupt(transfers.compute if is_sent else transfers.send_and_compute, len(self._rows))
        return weighted_sum(self._rows, self._ones, shared, self._logits, add_to)


class _Transfers:
    """The host's part of one round trip, which each replay runs again. It must keep no tensor of the graphs' pool."""

    def __init__(self, trips: RoundTrips, on_cpu: RoutedExperts, buffers: _Buffers, count: int, first: int) -> None:
        """The rows begin at `first` in the buffers, after `count` logits for each."""
        self._trips = trips
        self._on_cpu = on_cpu
        self._buffers = buffers
        self._count = count
        self._first = first
        self._width = buffers.results.shape[1]
        self._arrival: torch.cuda.Event | None = None

    def send(self, rows: int) -> None:
        end = self._first + rows * self._width
        self._buffers.on_host[:end].copy_(self._buffers.on_device[:end], non_blocking=True)
        self._arrival = mark(self._trips.card)

    def compute(self, rows: int) -> None:
        """Waits for the rows, and not for what was launched after them. It does not wait for the results to arrive."""
        buffers = self._buffers
        place = slice(self._first, self._first + rows * self._width)
        x = buffers.on_host[place].view(rows, self._width)
        logits = buffers.on_host[: rows * self._count].view(rows, self._count)
        results = buffers.results[:rows]
        target = buffers.on_device[place].view(rows, self._width)
        if self._arrival is not None:
            self._arrival.synchronize()  # which spins, as the kernels' threads do between two layers
        results.zero_()  # only now has the earlier layer's result surely left
        if self._trips.computes:
            self._on_cpu(x, logits, add_to=results)
        target.copy_(results, non_blocking=True)

    def send_and_compute(self, rows: int) -> None:
        self.send(rows)
        self.compute(rows)


def _aligned(floats: int) -> int:
    return -(-floats // _ALIGNED_FLOATS) * _ALIGNED_FLOATS
