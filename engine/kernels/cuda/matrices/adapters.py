"""LoRA adapters: each row through its own two thin matrices, in launches that a graph can replay for any mix."""

from collections import defaultdict

import torch
from torch.nn.functional import pad

from engine.kernels.cuda.graphs import MOST_ROWS
from engine.kernels.cuda.matrices.linear import rounded
from engine.kernels.cuda.matrices.packed import Packed
from engine.kernels.cuda.matrices.products import FEW_ROWS, Groups, Stack, grouped
from engine.kernels.cuda.transfer import integers, upload
from engine.kernels.interface import Factors, LowRank, Norm


class Adapters:
    """Packs adapters, and holds the present batch's rows grouped by their adapter."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._count = 0
        self._fixed: Groups | None = None  # for as many rows as a graph has, at addresses that never change
        self._groups: Groups | None = None

    def pack(self, adapters: list[list[Factors]], dtype: torch.dtype) -> LowRank:
        """Packs what each adapter adds to one matrix.

        Pairs that add to the same columns share their launches, and are padded to the highest rank among them.
        """
        self._count = len(adapters)
        by_columns: defaultdict[tuple[int, int], dict[int, Factors]] = defaultdict(dict)
        for adapter, adapter_pairs in enumerate(adapters):
            for factors in adapter_pairs:
                by_columns[factors.column, len(factors.up)][adapter] = factors
        pairs = [self._stacks(each, dtype) for each in by_columns.values()]

        def add(x: torch.Tensor, norm: Norm | None, out: torch.Tensor) -> None:
            assert self._groups, "`choose` comes first"
            x = rounded(x, norm, dtype)
            for down, up in pairs:
                up(down(x, self._groups).to(dtype), self._groups, add_to=out)

        return add

    def choose(self, adapters: list[int]) -> None:
        """Groups the rows by their adapters, where -1 is none."""
        padded = upload(torch.tensor(adapters + [-1] * (MOST_ROWS - len(adapters))), self._device)
        if len(adapters) > MOST_ROWS:
            self._groups = grouped(padded, self._count)
            return
        groups = grouped(padded, self._count, FEW_ROWS)
        if self._fixed is None:
            self._fixed = Groups(
                integers(groups.tiles.numel(), self._device).view(-1, 3), integers(MOST_ROWS, self._device), FEW_ROWS
            )
        assert self._fixed.order is not None and groups.order is not None
        self._fixed.tiles.copy_(groups.tiles)
        self._fixed.order.copy_(groups.order)
        self._groups = self._fixed

    def _stacks(self, pairs: dict[int, Factors], dtype: torch.dtype) -> tuple[Stack, Stack]:
        """Returns the stacks of the down and of the up matrices, from one pair for each of some adapters."""
        rank = max(len(factors.down) for factors in pairs.values())
        downs: list[list[tuple[int, Packed]]] = [[] for _ in range(self._count)]
        ups: list[list[tuple[int, Packed]]] = [[] for _ in range(self._count)]
        for adapter, factors in pairs.items():
            lacking = rank - len(factors.down)
            down = pad(factors.down, (0, 0, 0, lacking)).to(dtype)
            up = pad(factors.up.float() * factors.scale, (0, lacking)).to(dtype)
            downs[adapter].append((0, Packed.of(down, self._device)))
            ups[adapter].append((factors.column, Packed.of(up, self._device)))
        return Stack(downs), Stack(ups)
