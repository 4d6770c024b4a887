"""Attention layers with random inputs, and a cache to run them over."""

import random

import torch

from cache.attention import AttentionTable
from cache.layout import AttentionKind, LayerPlace
from cache.pool import BlockPool
from cache.storage import SlabStorage
from engine.kernels.batch import Batch, Span
from engine.kernels.interface import AttentionLayer, Norm


class Cache:
    """One layer's cache in slabs of three blocks. Whatever was never written is NaN."""

    def __init__(self, backend, layer, sequences):
        self.backend, self.layer = backend, layer
        kind = AttentionKind(2 * layer.kv_heads * (layer.head_size * layer.dtype.itemsize + 4))
        self.storage = SlabStorage(layer.place.offset + kind.layer_bytes)
        pool = BlockPool(None, 3, self.storage)
        self.tables = [AttentionTable(pool, 0, kind) for _ in sequences]
        for table, qkv in zip(self.tables, sequences, strict=True):
            pool.reserve(table.needed(0, len(qkv)))
            table.extend(0, len(qkv), [])
        for block in self.storage.blocks:
            block.fill_(0xFF)
        self.sequences = sequences

    def attend(self, windows):
        """Takes (sequence, start, end) and returns each window's output."""
        batch = Batch(
            [Span([0] * (end - start), start, [self.tables[i].view()]) for i, start, end in windows], self.storage
        )
        qkv = torch.cat([self.sequences[i][start:end] for i, start, end in windows])
        frequencies = torch.logspace(0, -4, max(1, self.layer.head_size * 3 // 8))
        self.backend.rope_and_store(qkv, self.backend.rotation(batch.positions, frequencies, 1.0), self.layer, batch)
        return self.backend.attention(qkv, self.layer, batch).split([end - start for _, start, end in windows])


def attention_case(dtype, norms=False, **shape):
    size = shape["head_size"]
    if norms:
        shape |= {"query_norm": Norm(torch.rand(size) + 1, 1e-6), "key_norm": Norm(torch.rand(size), 1e-6)}
    layer = AttentionLayer(scale=size**-0.5, dtype=dtype, place=LayerPlace(0, 128), **shape)
    return layer, [torch.randn(length, (layer.heads + 2 * layer.kv_heads) * size) for length in (1, 33, 257, 590)]


def attend(backend, layer, sequences, widths, kind=Cache):
    """The positions before `first` are never written, and so are NaN."""
    cache, rng = kind(backend, layer, sequences), random.Random(0)
    done, outputs = [layer.first] * len(sequences), [[] for _ in sequences]
    while windows := [
        (i, done[i], min(len(x), done[i] + rng.choice(widths))) for i, x in enumerate(sequences) if done[i] < len(x)
    ]:
        for (i, _, end), output in zip(windows, cache.attend(windows), strict=True):
            outputs[i].append(output)
            done[i] = end
    return torch.cat([output for own in outputs for output in own])


class LatentCache(Cache):
    """A sequence's row is its key, and then its queries."""

    def attend(self, windows):
        spans = [Span([0] * (end - start), start, [self.tables[i].view()]) for i, start, end in windows]
        batch, layer = Batch(spans, self.storage), self.layer
        rows = torch.cat([self.sequences[i][start:end] for i, start, end in windows])
        keys, queries = (part.contiguous().clone() for part in rows.tensor_split([layer.head_size], dim=1))
        self.backend.rope_and_store(keys, self.backend.rotation(batch.positions, frequencies(layer), 1.0), layer, batch)
        return self.backend.attention(queries, layer, batch).split([end - start for _, start, end in windows])


def frequencies(layer):
    return torch.logspace(0, -4, (layer.head_size - layer.latent) // 2)


def latent_case(heads, latent, rotary, dtype=torch.float32, **options):
    torch.manual_seed(0)
    size, norm = latent + rotary, Norm(torch.rand(latent) + 0.5, 1e-6)
    shape = heads, 1, size, size**-0.5, dtype, LayerPlace(0, 128)
    layer = AttentionLayer(*shape, key_norm=norm, projected=0, latent=latent, **options)
    return layer, [torch.randn(layer.first + length, (1 + heads) * size) for length in (1, 33, 300)]
