"""The launches that are compiled. Each attention kernel takes seconds, so the options are spread over a few."""

import torch

from cache.attention import AttentionTable
from cache.layout import AttentionKind, LayerPlace
from cache.pool import BlockPool
from cache.storage import SlabStorage
from engine.kernels.batch import Batch, Span
from engine.kernels.cuda.attention import PagedAttention
from engine.kernels.cuda.backend import CudaBackend
from engine.kernels.cuda.card import Card
from engine.kernels.interface import AttentionLayer, Norm
from engine.startup.self_check import exercise

F32, F16, BF16, INT8 = torch.float32, torch.float16, torch.bfloat16, torch.int8
# The rows' dtype, the cache's, query heads for each KV head, the head size, the window's width, and norms and a cap.
ATTENTION = [
    (BF16, BF16, 4, 128, 1, False),
    (BF16, BF16, 4, 128, 64, False),
    (F16, F16, 2, 256, 64, True),
    (BF16, INT8, 7, 96, 1, True),
    (F32, F32, 3, 256, 1, False),
]


def launch_attention(rows, cache, group, size, width, extras):
    norm = Norm(torch.ones(size), 1e-6) if extras else None
    layer = AttentionLayer(8 * group, 8, size, 0.1, cache, LayerPlace(0, 0), None, 30.0 * extras or None, norm, norm)
    storage = SlabStorage(64)
    pool = BlockPool(None, 2, storage)
    pool.reserve(2)
    table = AttentionTable(pool, 0, AttentionKind(2))
    table.extend(0, width, [])
    paged = PagedAttention(torch.device("cpu"), 2, 1 << 16)
    paged.bind(Batch([Span([0] * width, 0, [table.view()])], storage))
    qkv = torch.empty(width, 8 * (group + 2) * size, dtype=rows)
    paged.rope_and_store(qkv, None if rows == F32 else torch.empty(width, size), layer)
    paged.attention(qkv, layer)


def launch_everything():
    for dtype in (BF16, F16, F32):
        exercise(CudaBackend(Card(torch.device("cpu"), "no device", 2), 0, 1), dtype)
    for case in ATTENTION:
        launch_attention(*case)
