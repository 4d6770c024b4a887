"""Where a prompt's images lie, and what follows from that for its chunks, its blocks and its positions."""

from collections.abc import Container
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cache.layout import BLOCK_TOKENS
from engine.execution.step import ImageRun, ImageView
from engine.messages import Image


class WantedImage(NamedTuple):
    """An image whose features a sequence needs."""

    key: bytes  # of its features
    image: Image


class _Shift(NamedTuple):
    """From a position of the prompt on, RoPE's positions differ from the prompt's by this amount."""

    first: int
    amount: int


class PromptImages:
    """The images of one prompt, each with the runs of positions that get its features."""

    def __init__(self, images: tuple[Image, ...], scope: bytes) -> None:
        self._images = {scope + image.digest: image for image in images}  # by the key of their features
        self._runs: list[ImageRun] = []
        self._shifts = [_Shift(first=0, amount=0)]
        self.contents: dict[int, bytes] = {}  # as in `BlockTables`
        for image in images:
            own_runs = [range(start, end) for start, end in image.runs]
            block = own_runs[0].start // BLOCK_TOKENS
            self.contents[block] = self.contents.get(block, b"") + image.digest
            rows = 0
            for positions in own_runs:
                self._runs.append(ImageRun(scope + image.digest, rows, positions))
                rows += len(positions)
            if image.grid:  # for RoPE, it takes up only as many positions as its longer side has
                self._shifts.append(_Shift(own_runs[-1].stop, self._shifts[-1].amount + max(image.grid) - rows))
        self.together = self._together(self._runs)

    def next(self, computed: int) -> WantedImage | None:
        """The first image whose features are still needed, once so many tokens have been computed."""
        for run in self._runs:
            if run.positions.stop > computed:
                return WantedImage(run.key, self._images[run.key])
        return None

    def chunk_end(self, start: int, end: int, encoded: Container[bytes], may_overrun: bool) -> int:
        """Where a chunk that was meant to reach from `start` to `end` really ends.

        It stops before features that are not there yet, and takes tokens that belong together all or not at all.
        """
        for run in self._runs:
            positions = run.positions
            if positions.stop <= start or positions.start >= end:
                continue
            if run.key not in encoded:
                return max(start, positions.start)
            if positions.stop > end and self._images[run.key].together:
                return positions.stop if may_overrun and positions.start == start else positions.start
        return end

    def view(self, start: int, end: int) -> ImageView:
        """What the images mean for the chunk from `start` to `end`."""
        runs = []
        for run in self._runs:
            within = range(max(start, run.positions.start), min(end, run.positions.stop))
            if within:
                runs.append(ImageRun(run.key, run.row + within.start - run.positions.start, within))
        has_grid = any(self._images[run.key].grid for run in runs)
        return ImageView(
            runs=tuple(runs),
            together=self._together(runs),
            shift=self._shift(start),
            axes=self._axes(runs, start, end) if has_grid else None,
        )

    def _together(self, runs: list[ImageRun]) -> tuple[range, ...]:
        """The positions of those runs whose tokens attend to one another both ways."""
        return tuple(run.positions for run in runs if self._images[run.key].together)

    def _axes(self, runs: list[ImageRun], start: int, end: int) -> NDArray[np.int32]:
        """RoPE's time, row and column for each of a chunk's tokens. For text, all three are the same."""
        axes = np.array([[position + self._shift(position) for position in range(start, end)]] * 3, np.int32)
        for run in runs:
            grid = self._images[run.key].grid
            assert grid
            places = np.arange(run.row, run.row + len(run.positions))
            rows, columns = np.divmod(places, grid[1])
            own = axes[:, run.positions.start - start : run.positions.stop - start]
            image_start = own[0, 0] - run.row
            own[:] = image_start + np.stack([np.zeros_like(places), rows, columns])
        return axes

    def _shift(self, position: int) -> int:
        return next(shift.amount for shift in reversed(self._shifts) if shift.first <= position)
