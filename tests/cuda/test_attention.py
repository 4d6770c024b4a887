"""RoPE, the cache write and attention in Triton, against the reference back end."""

from dataclasses import replace

import pytest
import torch

from cache.attention import AttentionTable
from cache.layout import AttentionKind, LayerPlace
from cache.pool import BlockPool
from cache.storage import SlabStorage
from engine.kernels.batch import Batch, Span
from engine.kernels.cuda import attention, pages, workspace
from engine.kernels.cuda.attention import PagedAttention
from engine.kernels.cuda.card import Card
from engine.kernels.interface import AttentionLayer, Norm
from engine.kernels.reference import gather
from engine.kernels.reference.backend import ReferenceBackend
from tests.cuda.ordered_dot import ordered_dot

F32, F16, BF16, INT8 = torch.float32, torch.float16, torch.bfloat16, torch.int8
TOLERANCES = {F32: 2e-5, F16: 4e-3, BF16: 3e-2}
MULTIPROCESSORS = 8
reference = ReferenceBackend()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def make_layer(heads, kv_heads, size, dtype=F32, device="cpu", norms=False, **fields):
    if norms:
        weights = torch.linspace(0.5, 1.5, size, device=device)
        fields |= {"query_norm": Norm(weights, 1e-6), "key_norm": Norm(weights.flip(0), 0.1)}
    return AttentionLayer(heads, kv_heads, size, size**-0.5, dtype, LayerPlace(0, 192), **fields)


def make_paged(device, layer, reserve=None):
    if reserve is None:
        reserve = workspace.reserve_bytes(MULTIPROCESSORS, layer.heads, layer.kv_heads, layer.head_size)
    return PagedAttention(Card(device, "a card", MULTIPROCESSORS), reserve)


class Cache:
    """One layer's cache in slabs of three blocks. Whatever was never written is NaN."""

    def __init__(self, layer, device, panel=None):
        self.layer, self.device, self.panel = layer, device, panel
        head_bytes = layer.head_size * layer.dtype.itemsize + 4 * (layer.dtype == INT8)
        self.kind = AttentionKind(2 * layer.kv_heads * head_bytes, layer.window)
        self.storage = SlabStorage(layer.place.offset + self.kind.layer_bytes, device=device)
        self.pool = BlockPool(None, 3, self.storage)
        self.tables = {}

    def batch(self, windows):
        """Of (sequence, start, end). Blocks that have left a sliding window are gone from the tables."""
        known = len(self.storage.blocks)
        for sequence, start, end in windows:
            table = self.tables.setdefault(sequence, AttentionTable(self.pool, 0, self.kind))
            while table.first < self.kind.oldest_block(start):
                self.storage.blocks[table.blocks.pop(0)].fill_(0xFF)
                table.first += 1
            self.pool.reserve(table.needed(start, end))
            table.extend(start, end, [])
        for block in self.storage.blocks[known:]:
            block.fill_(0xFF)
        return Batch(
            [Span([0] * (end - start), start, [self.tables[i].view()]) for i, start, end in windows], self.storage
        )

    def remember(self, sequence, history):
        """Writes [token, keys or values, kv_heads, head_size] with torch, which is quicker than the interpreter."""
        batch = self.batch([(sequence, 0, len(history))])
        gather.store(*history.to(self.device).unbind(1), self.layer, batch, self.panel)

    def contents(self):
        return torch.stack(self.storage.blocks).cpu()


class Twins:
    """The same sequences in our cache and in the reference's."""

    def __init__(self, device, histories, *shape, rows=None, rotated=None, reserve=None, **fields):
        self.layer = layer = make_layer(*shape, device=device, **fields)
        self.device, self.dtype = device, rows or layer.dtype
        self.ours = Cache(layer, device, layer.head_size)
        self.theirs = Cache(make_layer(*shape, **fields), torch.device("cpu"))
        self.paged = make_paged(device, layer, reserve)
        self.rotated = layer.head_size if rotated is None else rotated
        self.lengths = list(histories)
        for sequence, length in enumerate(histories):
            history = torch.randn(length, 2, layer.kv_heads, layer.head_size)
            for cache in (self.ours, self.theirs) if length else ():
                cache.remember(sequence, history)
        coarse = layer.dtype == INT8  # a last bit can round a key to the next integer
        self.tolerance = max(TOLERANCES[self.dtype], TOLERANCES.get(layer.dtype, 0), 1e-2 * coarse)

    def expect(self, widths, rows=None):
        """Advances the first sequences. Returns our batch and inputs, padded to `rows`, and the reference's output."""
        layer = self.theirs.layer
        windows = [(i, self.lengths[i], self.lengths[i] + width) for i, width in enumerate(widths)]
        self.lengths[: len(widths)] = [end for _, _, end in windows]
        batch, real = self.theirs.batch(windows), sum(widths)
        qkv = torch.randn(rows or real, (layer.heads + 2 * layer.kv_heads) * layer.head_size).to(self.dtype)
        positions = torch.nn.functional.pad(batch.positions, (0, len(qkv) - real))
        rotation = reference.rotation(positions, torch.logspace(0, -4, self.rotated // 2), 1.0)
        theirs = qkv[:real].to(F32, copy=True)
        reference.rope_and_store(theirs, rotation[:real] if self.rotated else None, layer, batch)
        inputs = qkv.to(self.device), rotation.to(self.device) if self.rotated else None
        return self.ours.batch(windows), *inputs, reference.attention(theirs, layer, batch)

    def step(self, widths):
        batch, qkv, rotation, expected = self.expect(widths)
        self.paged.bind(batch)
        self.paged.rope_and_store(qkv, rotation, self.layer)
        self.close(self.paged.attention(qkv, self.layer), expected)
        gathered = gather.gather_attention(qkv, self.layer, batch, self.ours.panel)
        self.close(gathered, expected)
        return qkv, batch

    def close(self, actual, expected):
        assert actual.dtype == self.dtype
        torch.testing.assert_close(actual.cpu().float(), expected, atol=self.tolerance, rtol=self.tolerance)

    @property
    def split(self):
        return bool(self.paged.workspace.any())


CASES = {
    "float32, grouped heads": ((6, 2, 64, F32), {}),
    "float16, norms": ((4, 1, 128, F16), {"norms": True}),
    "float32, sliding and capped": ((2, 1, 80, F32), {"window": 300, "softcap": 1.5, "rotated": 20}),
    "float16, the largest head": ((1, 1, 256, F16), {"rotated": 0}),
    "int8 from float16": ((2, 2, 96, INT8), {"rows": F16}),
    "int8 from float32": ((5, 1, 18, INT8), {"rows": F32, "window": 290, "softcap": 2.0, "norms": True}),
    "float16 from float32": ((3, 1, 64, F16), {"rows": F32}),
    "bfloat16": ((8, 2, 128, BF16), {"norms": True}),
    "int8 from bfloat16": ((8, 2, 128, INT8), {"rows": BF16}),
}


@pytest.mark.parametrize("case", CASES)
def test_decoding_and_ragged_windows_match_the_reference_across_slabs(device, case):
    shape, fields = CASES[case]
    if "bfloat16" in case and device.type == "cpu":
        pytest.skip("the interpreter cannot multiply bfloat16")
    twins = Twins(device, [0, 31, 400], *shape, **fields)
    twins.step([1, 1, 1])
    assert twins.split
    twins.step([3, 18, 1])


def test_prompt_chunks_and_draft_checks_are_split_too(device):
    for width in (4, 18):
        twins = Twins(device, [1030], 4, 1, 64, F16)
        twins.step([width])
        assert twins.split


@pytest.mark.parametrize("window", [1, 5, 33])
def test_a_window_narrower_than_a_tile_hides_all_older_tokens(device, window):
    Twins(device, [60], 1, 1, 64, F32, window=window).step([10])


def test_a_group_may_have_more_heads_than_a_tile_has_rows(device):
    Twins(device, [40, 3], 71, 1, 16, F16).step([1, 2])


def test_more_splits_than_are_merged_at_once_keep_their_weights(device):
    twins = Twins(device, [2310], 5, 1, 16, F32)
    qkv, batch = twins.step([1])
    qkv[:, :16] = qkv[:, 80:96] * 30  # along the newest key, so that the last split outweighs all before it
    qkv[:, 16:80] *= 30  # a plain exp would overflow
    fused, gathered = twins.paged.attention(qkv, twins.layer), gather.gather_attention(qkv, twins.layer, batch, 16)
    torch.testing.assert_close(fused, gathered, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize(("rows", "split"), [(0, False), (3, False), (4, True)])
def test_a_workspace_too_small_to_fill_the_device_only_means_fewer_programs(device, rows, split):
    reserve = 128 + rows * 66 * 4
    twins = Twins(device, [520], 2, 2, 64, F32, reserve=reserve)
    twins.step([1])
    assert twins.split == split


def test_the_workspace_is_the_reserve_and_can_be_used_again(device):
    twins = Twins(device, [300], 2, 1, 64, F16)
    assert twins.paged.workspace.nbytes == workspace.reserve_bytes(MULTIPROCESSORS, 2, 1, 64)
    qkv, _ = twins.step([1])
    first = twins.paged.attention(qkv, twins.layer)
    twins.paged.workspace[workspace.counters(MULTIPROCESSORS) :] = torch.nan
    assert torch.equal(twins.paged.attention(qkv, twins.layer), first)


@pytest.mark.parametrize("dtype", [F32, F16, INT8])
def test_the_cache_write_gives_the_bytes_that_gather_does_and_touches_no_others(device, dtype):
    layer = make_layer(2, 2, 24, dtype)
    ours, theirs = Cache(layer, device), Cache(layer, torch.device("cpu"))
    qkv = torch.randn(5, 6, 24)
    qkv[1, 2] = 0
    qkv[2, 4] = torch.arange(24) + 0.5  # halves, which round to even
    qkv[2, 4, 0] = 127
    for cache in (ours, theirs):
        cache.batch([(0, 0, 30)])
    windows = [(0, 30, 34), (1, 0, 1)]
    gather.store(qkv[:, 2:4], qkv[:, 4:], layer, theirs.batch(windows), panel=24)
    paged = make_paged(device, layer)
    paged.bind(ours.batch(windows))
    paged.rope_and_store(qkv.flatten(1).to(device), None, layer)
    assert torch.equal(ours.contents(), theirs.contents())


@pytest.mark.parametrize("dtype", [F16, INT8])
def test_a_key_that_is_not_a_number_spoils_its_own_row_alone(device, dtype):
    twins = Twins(device, [300, 9], 1, 1, 32, dtype, rows=F16)
    batch, qkv, rotation, expected = twins.expect([1, 1])
    qkv[0, 40] = torch.nan
    twins.paged.bind(batch)
    twins.paged.rope_and_store(qkv, rotation, twins.layer)
    out = twins.paged.attention(qkv, twins.layer)
    assert out[0].isnan().all()
    twins.close(out[1], expected[1])


def test_a_plan_and_a_page_table_are_sent_again_only_when_they_change(device, monkeypatch):
    twins, sent, upload = Twins(device, [253, 62], 1, 1, 16, F32), [], pages.overwrite
    monkeypatch.setattr(pages, "overwrite", lambda *args: sent.append(upload(*args)))
    counts = []
    for _ in range(5):
        twins.step([1, 1])
        counts.append(len(sent))
        sent.clear()
    # The spans go every time. The third step has a new block, and the fourth a new block and a new split.
    assert counts == [3, 1, 2, 3, 1]


def test_another_storage_with_the_same_block_numbers_is_not_mistaken_for_the_last(device):
    first, second = (Twins(device, [40], 1, 1, 16, F32) for _ in range(2))
    second.paged = first.paged
    first.step([1])
    second.step([1])


class Recorded:
    """Stands in for a kernel while a graph is captured: keeps each launch's grid and arguments."""

    def __init__(self, kernel, launches):
        self.kernel, self.launches = kernel, launches

    def __getitem__(self, grid):
        return lambda *args, **options: self.launches.append(lambda: self.kernel[grid](*args, **options))


@pytest.mark.parametrize("window", [None, 270])
def test_launches_recorded_on_an_empty_batch_serve_every_later_one(device, monkeypatch, window):
    twins, launches = Twins(device, [31, 2, 0], 2, 1, 64, F32, window=window), []
    paged, layer = twins.paged, twins.layer
    qkv, rotation = torch.zeros(4, 4 * 64, device=device), torch.zeros(4, 64, device=device)
    paged.bind(Batch([], twins.ours.storage), 4)
    with monkeypatch.context() as patch:
        for name in ("attend", "rotate_and_store"):
            patch.setattr(attention, name, Recorded(getattr(attention, name), launches))
        paged.rope_and_store(qkv, rotation, layer)
        out = paged.attention(qkv, layer)
    layers = paged.bound_layers

    def replay(rows):
        batch, new_qkv, new_rotation, expected = twins.expect([1] * rows, 4)
        qkv.copy_(new_qkv), rotation.copy_(new_rotation), out.fill_(7)
        paged.bind(batch, 4, layers)
        for launch in launches:
            launch()
        twins.close(out[:rows], expected)
        assert torch.equal(qkv[rows:], new_qkv[rows:]) and (out[rows:] == 7).all()

    replay(2)
    history = torch.randn(420, 2, 1, 64)  # more slabs, a longer page table, and splits
    for cache in (twins.ours, twins.theirs):
        cache.remember(2, history)
    twins.lengths[2] = 420
    replay(3)
    assert twins.split
    twins.step([2])  # a step outside the graph
    replay(1)
    replay(3)


@pytest.mark.parametrize("widths", [[3], [1, 1, 1]])
def test_fixed_rows_refuse_a_batch_that_does_not_fit(device, widths):
    twins = Twins(device, [0, 0, 0], 1, 1, 16, F32)
    with pytest.raises(ValueError, match="3 tokens do not fit in 2 rows"):
        twins.paged.bind(twins.expect(widths)[0], 2)


# The layer's sizes and fields. Rows are float32, so that no rounding of the result hides a last bit.
EXACT = {
    "gates, sinks and a soft cap": (
        (3, 1, 16, F16),
        {"gated": True, "sinks": torch.tensor([-1.0, 2.0, 9.0]), "softcap": 2.0},
    ),
    "int8 in a window": ((4, 1, 16, INT8), {"window": 262, "first": 3}),
    "latent": ((5, 1, 32, F16), {"latent": 16, "projected": 0}),
    "an image that sees both ways": ((2, 1, 16, F16), {"both_ways": True, "window": 300}),
}
HISTORY, TOKENS, IMAGE = 379, 10, range(383, 386)  # a split begins at 384
# The chunks, the other sequence's tokens in each step, the fixed rows, the multiprocessors and the reserve.
LOADS = {
    "a prompt, by one program": ([10], 0, None, 1, 0),
    "decodes and drafts, with a program for each split": ([1, 3, 5, 1], 0, None, 8, 1 << 16),
    "beside a prompt, with few slots": ([4, 3, 3], 9, None, 8, 3072),
    "padded, with more items than programs": ([7, 3], 1, 8, 1, 1 << 16),
}


@pytest.mark.parametrize("case", EXACT)
def test_a_token_gets_the_same_bits_in_any_chunk_and_any_batch(card, device, case):
    shape, fields = EXACT[case]
    layer = make_layer(*shape, **fields)
    if layer.sinks is not None:
        layer = replace(layer, sinks=layer.sinks.to(device))
    cache = Cache(layer, device, layer.head_size)
    for sequence in range(2):
        cache.remember(sequence, torch.randn(HISTORY + TOKENS, 2, 1, layer.head_size))
    if layer.latent:  # which lies in its own way
        for block in cache.storage.blocks:
            block.view(F16).normal_()
    tables = [[cache.tables[sequence].view()] for sequence in range(2)]
    qkv = 2 * torch.randn(TOKENS, (layer.heads * (1 + layer.gated) + layer.projected) * layer.head_size).to(device)

    def attend(chunks, beside, fixed_rows, multiprocessors, reserve):
        paged = PagedAttention(replace(card, multiprocessors=multiprocessors), reserve)
        outputs, done = [], 0
        for width in chunks:
            spans = [Span([0] * beside, 5, tables[1])] if beside else []
            spans.append(Span([0] * width, HISTORY + done, tables[0], together=(IMAGE,)))
            paged.bind(Batch(spans, cache.storage), fixed_rows)
            rows = torch.cat([qkv[:beside], qkv[done : done + width]])
            outputs.append(paged.attention(rows, layer)[beside:])
            done += width
        return torch.cat(outputs), bool(paged.workspace.any())

    with ordered_dot():
        results = {name: attend(*load) for name, load in LOADS.items()}
    expected, _ = results["a prompt, by one program"]
    assert [name for name, (found, _) in results.items() if not torch.equal(found, expected)] == []
    assert [split for _, split in results.values()][:3] == [False, True, True]


def test_gathering_with_grouped_heads_as_rows_changes_nothing():
    keys, values = torch.randn(2, 2, 9, 8)
    for width in (1, 3):
        queries, visible = torch.randn(6, width, 8), torch.ones(width, 9).tril(9 - width).bool()
        layer = make_layer(6, 2, 8)
        expected = gather._attend(queries, keys, values, visible, layer)
        torch.testing.assert_close(gather._attend_as_rows(queries, keys, values, visible, layer.scale), expected)
