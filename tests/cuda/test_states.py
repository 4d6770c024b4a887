"""Short convolutions and recurrent layers in Triton, against the reference back end, through the real block tables."""

import random

import pytest
import torch

from cache.layout import AttentionKind, lay_out
from cache.paged import BlockTables, PagedCache
from cache.pool import BlockPool
from cache.storage import SlabStorage
from cache.table import Marks
from engine.kernels.batch import Batch, Span
from engine.kernels.cuda.backend import CudaBackend
from engine.kernels.recurrence import Recurrence
from engine.kernels.reference.backend import ReferenceBackend
from engine.models.layers.recurrent import GatedDelta, Mamba2
from engine.models.layers.short_convolution import ShortConvolution
from engine.models.precision import Precision
from engine.startup.checks.mixers import build
from engine.startup.checks.rows import SIZE

PRECISION, ROLLBACK = Precision("float32"), 3
MIXERS = {
    "convolution": ShortConvolution(3),
    "convolution with a bias": ShortConvolution(4, bias=True),
    "gated delta": GatedDelta(Recurrence(True, 1, 2, 11, 7, 4, 7), 1e-6),
    "gated delta, tiled": GatedDelta(Recurrence(True, 2, 4, 4, 5, 2, 5, tiled=True), 1e-6),
    "Mamba-2": Mamba2(Recurrence(False, 1, 2, 6, 9, 4, 18, step_limits=(0.3, 1.5)), 1e-5, taps_bias=True),
    "Mamba-2 of one tap, in two strips": Mamba2(Recurrence(False, 1, 1, 128, 40, 1, 40), 1e-5),
}
# Each step's (sequence, width, how many of those are taken back). The third sequence resumes from the first's snapshot.
STEPS = [[(0, 30, 0), (1, 1, 0)], [(0, 4, 1), (1, 3, 2)], [(1, 1, 0), (0, 4, 3)], [(2, 2, 0), (0, 1, 0)], [(2, 1, 0)]]


def run(backend, mixer, replay):
    """Blocks are small, so that a state lies across several, and full of NaN until they are written."""
    [kind], rng = mixer.cache(SIZE, PRECISION, ROLLBACK), random.Random(0)
    layout = lay_out([kind, AttentionKind(10)], 256, 64)
    storage = SlabStorage(layout.block_bytes, device=backend.torch_device)
    cache = PagedCache(layout, BlockPool(None, 1024, storage))
    cache.pool.reserve(1)
    for block in storage.blocks:
        block.fill_(0xFF)
    built, outputs, sequences, done = build(backend, mixer, PRECISION, ROLLBACK), [], {}, {}

    def layers(batch, inputs):
        return inputs[0].copy_(built.run(inputs[1], None, batch))

    through = backend.replayed(layers) if replay else layers
    for step in STEPS:
        copies, spans = [], []
        for which, width, _ in step:
            if which not in sequences:
                sequences[which] = BlockTables(marks=Marks())
                done[which] = cache.open(sequences[which], [which % 2] * 99, 32 * (which == 2))
            assert cache.extend(sequences[which], done[which], done[which] + width, copies)
            cache.use_spare_blocks(sequences[which], copies)
            spans.append(Span([0] * width, done[which], [table.view() for table in sequences[which].groups]))
        for source, target in copies:
            storage.copy(source, target)
        batch, seeded = Batch(spans, storage), torch.Generator().manual_seed(rng.getrandbits(32))
        rows = torch.randn(len(batch.tokens), built.inputs, generator=seeded).to(backend.torch_device)
        outputs.append(through(batch, [rows.new_zeros(len(rows), built.outputs), rows]).cpu().clone())
        for which, width, back in step:
            done[which] += width - back
            cache.commit(sequences[which], [which % 2] * 99, done[which])
    assert done[2] == 35
    return torch.cat(outputs)


@pytest.mark.parametrize("replay", [False, True], ids=["launched", "replayed"])
@pytest.mark.parametrize("name", MIXERS)
def test_prompts_refused_drafts_and_a_snapshot_match_the_reference(card, name, replay):
    expected, found = run(ReferenceBackend(), MIXERS[name], False), run(CudaBackend(card, 0, 8), MIXERS[name], replay)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
