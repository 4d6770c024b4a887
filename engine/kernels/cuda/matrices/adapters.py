"""LoRA adapters: each row through its own two thin matrices, in launches that a graph can replay for any mix."""

from collections import defaultdict

import numpy as np
import torch
from torch.nn.functional import pad

from engine.kernels.cuda.matrices.grouping import FEW_ROWS, Groups, most_tiles
from engine.kernels.cuda.matrices.packed import Packed
from engine.kernels.cuda.matrices.products import Stack
from engine.kernels.cuda.norm import rms_norm
from engine.kernels.cuda.transfer import upload
from engine.kernels.interface import Factors, LowRank, Norm


class Adapters:
    """Packs adapters, and holds the present batch's rows grouped by their adapter.

    The groups are one table: three numbers for each row's possible tile, and then the rows' order. For up to
    `most_rows` rows it stays at one address, so a graph of any size up to that can read it.
    """

    def __init__(self, device: torch.device, most_rows: int) -> None:
        self._device = device
        self._most_rows = most_rows
        self._count = 0
        with torch.inference_mode(False):  # or it could be refreshed only in that mode
            self._fixed_table = torch.zeros(4 * most_rows, dtype=torch.int32, device=device)
        self._table = self._fixed_table
        self._chosen: list[int] = []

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
            if norm is not None:
                x = rms_norm(x, norm, dtype)
            groups = self._groups(len(x))
            for down, up in pairs:
                up(down(x, groups, dtype=dtype), groups, add_to=out)

        return add

    def choose(self, adapters: list[int]) -> None:
        """Groups the rows by their adapters, where -1 is none. Any rows of padding after them have none."""
        if adapters == self._chosen:  # as in most decode steps
            return
        table = upload(_grouped(adapters, max(len(adapters), self._most_rows)), self._device)
        self._table = table if len(adapters) > self._most_rows else self._fixed_table.copy_(table)
        self._chosen = list(adapters)

    def _groups(self, rows: int) -> Groups:
        """Returns views of the table, whose shapes depend on `rows` alone."""
        capacity = len(self._table) // 4
        tiles = self._table[: 3 * most_tiles(rows, self._count, FEW_ROWS)].view(-1, 3)
        return Groups(tiles, self._table[3 * capacity :], FEW_ROWS)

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
        return Stack(downs, dtype), Stack(ups, dtype)


def _grouped(adapters: list[int], capacity: int) -> torch.Tensor:
    """Returns the table for these rows, with room for `capacity`. The tiles that have rows come first."""
    chosen = np.array(adapters, np.int32)
    order = np.argsort(chosen, kind="stable")
    present, firsts, counts = np.unique(chosen[order], return_index=True, return_counts=True)
    tiles = []
    for adapter, first, end in zip(present, firsts, firsts + counts, strict=True):
        if adapter >= 0:
            tiles += [(adapter, place, end) for place in range(first, end, FEW_ROWS)]
    table = np.zeros(4 * capacity, np.int32)
    table[: 3 * len(tiles)] = np.ravel(tiles)
    table[3 * capacity :][: len(order)] = order
    return torch.from_numpy(table)
