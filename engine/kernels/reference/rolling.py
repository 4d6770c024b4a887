"""Reads and advances a layer's rolling windows in plain torch."""

import torch

from cache.layout import LayerPlace, RollingKind
from engine.kernels.batch import Batch


def roll(rows: torch.Tensor, kind: RollingKind, place: LayerPlace, batch: Batch) -> list[tuple[int, torch.Tensor]]:
    """Appends each span's float32 rows to its window, and leaves any snapshot.

    Returns, for each span, the window's `base` and the run of rows from that position to the span's end.
    """

    def window(block: int) -> torch.Tensor:
        data = batch.storage.blocks[block].narrow(0, place.offset, kind.layer_bytes)
        return data.view(torch.float32).view(kind.width, -1)

    runs = []
    slots = kind.width
    for row, width, start, block, tokens, base, snapshot, boundary in batch.rolls(place.group).tolist():
        kept = window(block)[slots - (tokens - base) : slots - (tokens - start)]
        run = torch.cat([kept, rows[row : row + width]])
        window(block)[-len(run) :] = run[-slots:]
        if snapshot >= 0 and start < boundary <= start + width:
            history = run[max(0, boundary - kind.history) - base : boundary - base]
            window(snapshot)[slots - len(history) :] = history
        runs.append((base, run))
    return runs
