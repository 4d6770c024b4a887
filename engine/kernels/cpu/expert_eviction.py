"""Decides which expert leaves the memory for another, and which are read ahead. Needs no torch.

A step passes through the layers in a circle, so the least recently used expert is often the next to be needed. In
place of that rule there are two. A call with few rows evicts the expert that rows choose least often. A call with so
many that it needs nearly all of a layer evicts from the layer whose turn is furthest off, which is the one just done.
"""

import numpy as np

_REMEMBERED_ROWS = 64  # about so many of the last rows decide how popular an expert is
_MOST_WEIGHT = 0.5  # of one call in that, however many rows it has
_SWEEPING_PICKS = 2  # for each expert, on average, from which a call needs nearly all of them


class Eviction:
    """What is known of the experts of all layers, each of which goes by its index among those."""

    def __init__(self) -> None:
        self._layers: list[slice] = []
        self._chosen: list[int] = []  # by a row, in each layer
        self._layer_of = np.empty(0, np.int64)
        self._sizes = np.empty(0, np.int64)
        self._shares = np.empty(0)  # of the recent rows that chose it
        self._evictable = np.empty(0, bool)  # in memory, and not in use
        self._layer = 0  # of the present call
        self._rows = 0
        self._sweeps = False

    def add_layer(self, experts: int, chosen: int, size: int) -> None:
        """Adds the next layer, whose experts are not in memory. Each can take the place of any other of its `size`."""
        self._layer_of = np.append(self._layer_of, np.full(experts, len(self._layers)))
        self._layers.append(slice(len(self._sizes), len(self._sizes) + experts))
        self._chosen.append(chosen)
        self._sizes = np.append(self._sizes, np.full(experts, size))
        self._shares = np.append(self._shares, np.full(experts, chosen / experts))
        self._evictable = np.append(self._evictable, np.zeros(experts, bool))

    def observe(self, layer: int, numbers: list[int], heights: list[int]) -> None:
        """Begins a call, in which `heights` rows have chosen the layer's experts of these numbers."""
        shares = self._shares[self._layers[layer]]
        picks = sum(heights)
        self._layer = layer
        self._rows = max(1, picks // self._chosen[layer])
        self._sweeps = picks >= _SWEEPING_PICKS * len(shares)
        weight = min(self._rows / _REMEMBERED_ROWS, _MOST_WEIGHT)
        shares *= 1 - weight
        shares[numbers] += np.array(heights) * (weight / self._rows)

    def expected_next(self) -> list[int]:
        """The next layer's experts that the rows of a sweeping call will probably choose, the most popular first."""
        if not self._sweeps or self._layer + 1 == len(self._layers):
            return []
        following = self._layers[self._layer + 1]
        shares = self._shares[following]
        order = np.argsort(-shares, kind="stable")
        return [following.start + int(number) for number in order if shares[number] * self._rows >= 1]

    def hold(self, experts: list[int]) -> None:
        self._evictable[experts] = False

    def release(self, experts: list[int]) -> None:
        """Allows these experts, which are in memory, to be evicted."""
        self._evictable[experts] = True

    def evict(self, size: int, spare_next_layer: bool) -> int | None:
        """Takes out the expert of this size that is least worth keeping, and returns it, or None if all are in use."""
        candidates = np.flatnonzero(self._evictable & (self._sizes == size))
        if spare_next_layer:
            candidates = candidates[self._layer_of[candidates] != self._layer + 1]
        if not len(candidates):
            return None
        worth = self._shares[candidates]
        if self._sweeps:
            layers_before_turn = (self._layer_of[candidates] - self._layer - 1) % len(self._layers)
            worth = worth - 2 * layers_before_turn  # a share is at most 1, so it decides only within a layer
        evicted = int(candidates[worth.argmin()])
        self._evictable[evicted] = False
        return evicted
