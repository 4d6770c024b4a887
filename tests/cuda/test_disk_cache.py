"""The prefix cache on disk under the CUDA back end, and the order of its copies against steps that run late."""

import contextlib
import threading
from types import SimpleNamespace

import pytest
import torch

from cache import staging
from cache.disk.files import BlockFiles
from cache.disk.tiered import TieredCache
from cache.layout import AttentionKind, lay_out
from cache.paged import BlockTables
from cache.pool import BlockPool
from cache.storage import SlabStorage
from tests.cuda.engines import TINY, cuda_engine
from tests.e2e.live import wait_until
from tests.engine.harness import generate, random_model

PROMPT = list(range(3, 36))


@pytest.mark.usefixtures("unchecked")
def test_a_prefix_outlives_its_worker_but_is_not_read_under_another_compiler_or_attention(tmp_path, monkeypatch):
    monkeypatch.setattr("engine.startup.gpu.warm_up", lambda *_: None)
    random_model(tmp_path / "model", **TINY)

    def start(**settings):
        on_disk = {"data_dir": str(tmp_path), "disk_cache_budget": 1 << 20, "max_num_batched_tokens": 32}
        return cuda_engine(tmp_path / "model", **on_disk | settings)

    def ask(engine):
        [reply] = generate(engine, [(PROMPT, {"max_tokens": 1, "logprobs": 2})])
        wait_until(lambda: not engine.stats().disk_pending_blocks, "the writer")
        return reply

    def finds_prefix(engine):
        return engine.generation.cache._files.name(key) in engine.generation.cache.catalog

    cold = ask(start())
    warm = ask(second := start())
    assert (cold.cached_tokens, warm.cached_tokens, second.stats().disk_read_blocks) == (0, 32, 1)
    [key] = second.pool.index.keys
    assert warm == cold and second.backend.name == "cuda" and finds_prefix(start())
    with monkeypatch.context() as patch:
        patch.setattr("triton.__version__", "9.9")
        assert not finds_prefix(start())
    monkeypatch.setattr("engine.startup.self_check.check_attention", lambda trial: trial.backend.fused and "wrong")
    assert not finds_prefix(start())


class LateStream:
    """A stream that runs its work only once somebody waits for an event behind it."""

    def __init__(self, *_):
        self.queued = []
        self.waits = 0


class LateEvent:
    def __init__(self, blocking):
        self.work = []

    def record(self, stream):
        stream.waits += 1
        self.work, stream.queued = stream.queued, []

    def synchronize(self):
        with torch.inference_mode():
            for work in self.work:
                work()


@pytest.fixture
def late_device(monkeypatch):
    """A storage whose `Staging` has stand-ins for torch's CUDA calls, and the stream of its steps."""
    steps = LateStream()
    cuda = SimpleNamespace(
        current_stream=lambda _: steps, Stream=LateStream, Event=LateEvent, stream=lambda _: contextlib.nullcontext()
    )
    unpinned = SimpleNamespace(
        cuda=cuda, uint8=torch.uint8, empty=lambda size, dtype, pin_memory: torch.empty(size, dtype=dtype)
    )
    monkeypatch.setattr(staging, "torch", unpinned)
    return SlabStorage(64, staging=staging.Staging(64, torch.device("cpu"))), steps


@torch.inference_mode()  # as the worker's thread is, and the disk's are not
def test_blocks_are_copied_only_after_the_steps_that_were_launched_have_run(tmp_path, late_device):
    storage, steps = late_device
    layout, tokens = lay_out([AttentionKind(2)], 256, 256), list(range(129))
    pool = BlockPool(4, 4, storage)
    files = BlockFiles(tmp_path / "blocks", b"", 64)
    written = threading.Event()
    cache = TieredCache(layout, pool, storage, files, 1 << 20, written.set)
    written.wait()

    def launch_filling(value):
        steps.queued.append(lambda: [block.fill_(value) for block in storage.blocks])

    cache.open(own := BlockTables(), tokens, reusable=0)
    cache.extend(own, 0, 128, copies=[])
    launch_filling(7)
    cache.commit(own, tokens, 128)
    cache.close(own)
    wait_until(lambda: cache.writer.written == 4, "the writer")
    assert steps.waits == 1

    pool.drop_cached()
    launch_filling(9)  # for the blocks' last holders
    cache.open(own := BlockTables(), tokens, reusable=128)
    assert cache.fetch(own)
    wait_until(lambda: cache.fetched(own), "the reader")
    storage.wait_for_steps()
    assert torch.cat(storage.blocks).unique().tolist() == [7]
