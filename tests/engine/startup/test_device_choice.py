import sys
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace
from structlog.testing import capture_logs

from cache.pool import BlockPool
from cache.storage import SlabStorage
from config.errors import StartupError
from config.settings import Settings
from engine.kernels.cuda.card import Card, find_card
from engine.kernels.gpu import Gpu, NoGpu
from engine.models.layers.compressed_attention import CompressedAttention
from engine.models.layers.dense import DenseMlp
from engine.models.layers.short_convolution import ShortConvolution
from engine.models.spec import Layer
from engine.startup.device_choice import plan_on_gpu
from tests.engine.startup.specs import SMOLLM2_135M

BIG = Gpu("Big Card", 132, 80 * 2**30)
CONVOLUTIONS = replace(SMOLLM2_135M, layers=(Layer(ShortConvolution(3), DenseMlp(8)), *SMOLLM2_135M.layers))
COMPRESSED = replace(
    SMOLLM2_135M, family="deepseek_v4", layers=(Layer(CompressedAttention(2, 8, 4, None), DenseMlp(8)),)
)


def with_attention(**fields):
    first, *others = SMOLLM2_135M.layers
    return replace(SMOLLM2_135M, layers=(*others, replace(first, mixer=replace(first.mixer, **fields))))


LACKS = [
    ({"quantization": "int8"}, BIG, None, "quantizing as it loads"),
    ({"kernels": "avx2"}, BIG, None, "kernels is avx2"),
    ({}, BIG, COMPRESSED, "compressed attention, which deepseek_v4 has"),
    ({}, NoGpu("Triton is not installed"), None, "Triton is not installed"),
    ({"paged_slab_blocks": "9999999", "kv_cache_budget": "none"}, BIG, None, "paged-slab-blocks"),
]


def place(found, draft=None, **settings):
    with capture_logs() as log:
        return plan_on_gpu(Settings(**settings), found, SMOLLM2_135M, draft, ()), [each["message"] for each in log]


@pytest.mark.parametrize(("settings", "found", "draft", "name"), LACKS)
def test_what_cuda_refuses_by_name_keeps_auto_on_the_cpu(settings, found, draft, name):
    with pytest.raises(StartupError, match=name):
        place(found, draft, device="cuda", **settings)
    plan, [warning] = place(found, draft, **settings)
    assert plan is None and name in warning and "Running on the CPU" in warning


def test_having_no_gpu_is_news_only_to_cuda():
    assert place(NoGpu("there is none", present=False)) == (None, [])
    with pytest.raises(StartupError, match="device is cuda, but there is none"):
        place(NoGpu("there is none", present=False), device="cuda")


def test_auto_takes_a_gpu_only_if_the_model_fits():
    plan, warnings = place(BIG)
    assert plan.gpu == BIG and plan.blocks > 100_000 and not warnings
    plan, [warning] = place(replace(BIG, free_bytes=300 * 2**20))
    assert plan is None and "300.0 MiB free" in warning


def test_a_big_gpus_reserve_makes_megabytes_of_budget_zero_blocks():
    assert place(BIG, kv_cache_budget="4MiB")[0].budget.zero_blocks
    assert not place(replace(BIG, multiprocessors=2), kv_cache_budget="4MiB")[0].budget.zero_blocks


@pytest.mark.parametrize(
    ("cuda", "visible", "triton", "major", "told"),
    [
        (None, False, True, 9, "has no CUDA"),
        ("13.0", False, True, 9, "finds no NVIDIA GPU"),
        ("13.0", True, False, 9, "Triton is not installed"),
        ("13.0", True, True, 7, "compute capability 7.0"),
        ("13.0", True, True, 8, None),
    ],
)
def test_the_search_for_a_gpu_names_what_is_missing(monkeypatch, cuda, visible, triton, major, told):
    properties = SimpleNamespace(name="Card", major=major, minor=0, multi_processor_count=108)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: visible)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (5, 9))
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__spec__=object()) if triton else None)
    found = find_card()
    if told:
        assert told in found.reason and found.present == visible
    else:
        assert isinstance(found, Card) and found.describe() == Gpu("Card", 108, 5, total_bytes=9)


def test_a_device_out_of_memory_is_a_full_pool_until_it_has_some_again(monkeypatch):
    def out_of_memory(*_, **__):
        raise torch.OutOfMemoryError

    pool = BlockPool(100, 2, SlabStorage(64, device=torch.device("meta")))
    assert pool.reserve(2) and pool.has_room(50)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "zeros", out_of_memory)
        assert not pool.reserve(3, insist=True) and not pool.has_room(3) and pool.has_room(2)
    assert pool.has_room(3) and pool.slabs == 2


@pytest.mark.parametrize(("share", "available"), [(None, 60), (0.5, 40), (0.9, 60)])
def test_the_share_of_a_gpu_is_of_its_whole_memory_and_never_more_than_is_free(share, available):
    card = Gpu("Shared Card", 132, 60 * 2**30, total_bytes=80 * 2**30)
    plan = plan_on_gpu(Settings(gpu_memory_utilization=share), card, SMOLLM2_135M, None, ())
    assert plan.available_bytes == available * 2**30
