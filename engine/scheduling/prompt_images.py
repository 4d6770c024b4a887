"""Where a prompt's images lie, and what follows from that for its chunks, its blocks and its positions."""

from collections.abc import Container

import numpy as np

from cache.layout import BLOCK_TOKENS
from engine.execution.step import ImageRun, ImageView
from engine.messages import Image


class PromptImages:
    def __init__(self, images: tuple[Image, ...], scope: bytes) -> None:
        self._images = {scope + image.digest: image for image in images}  # by the key of their features
        self._runs: list[ImageRun] = []
        self.contents: dict[int, bytes] = {}  # as in `BlockTables`
        self._shifts = [(0, 0)]  # of RoPE's positions, each from a position on
        for image in images:
            block, row = image.runs[0][0] // BLOCK_TOKENS, 0
            self.contents[block] = self.contents.get(block, b"") + image.digest
            for start, end in image.runs:
                self._runs.append(ImageRun(scope + image.digest, row, range(start, end)))
                row += end - start
            if image.grid:
                self._shifts.append((image.runs[-1][1], self._shifts[-1][1] + max(image.grid) - row))
        self.together = tuple(run.positions for run in self._runs if self._images[run.key].together)

    def next(self, computed: int) -> tuple[bytes, Image] | None:
        """The first whose features are still needed, after its key."""
        key = next((run.key for run in self._runs if run.positions.stop > computed), None)
        return None if key is None else (key, self._images[key])

    def chunk_end(self, start: int, end: int, encoded: Container[bytes], may_overrun: bool) -> int:
        """A chunk stops before features that are not there yet, and takes tokens that belong together all or not."""
        for key, _, positions in self._runs:
            if positions.stop <= start or positions.start >= end:
                continue
            if key not in encoded:
                return max(start, positions.start)
            if positions.stop > end and self._images[key].together:
                return positions.stop if may_overrun and positions.start == start else positions.start
        return end

    def view(self, start: int, end: int) -> ImageView:
        runs = []
        for key, row, positions in self._runs:
            if seen := range(max(start, positions.start), min(end, positions.stop)):
                runs.append(ImageRun(key, row + seen.start - positions.start, seen))
        together = tuple(run.positions for run in runs if self._images[run.key].together)
        if not any(self._images[run.key].grid for run in runs):
            return ImageView(tuple(runs), together, self._shift(start), None)
        axes = np.array([[position + self._shift(position) for position in range(start, end)]] * 3, np.int32)
        for key, row, positions in runs:
            grid = self._images[key].grid
            assert grid
            places = np.arange(row, row + len(positions))
            own = axes[:, positions.start - start : positions.stop - start]
            own[:] = own[0, 0] - row + np.stack([0 * places, *divmod(places, grid[1])])
        return ImageView(tuple(runs), together, self._shift(start), axes)

    def _shift(self, position: int) -> int:
        return next(shift for first, shift in reversed(self._shifts) if first <= position)
