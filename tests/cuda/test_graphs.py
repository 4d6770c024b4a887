import contextlib
import gc
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from cache.storage import SlabStorage
from engine.kernels.batch import Batch, Span
from engine.kernels.cuda import capture
from engine.kernels.cuda.backend import CudaBackend
from engine.kernels.cuda.graphs import ReplayedLayers, piece_sizes
from engine.kernels.interface import Norm
from engine.kernels.recurrence import Recurrence
from engine.models.decoder import Decoder
from engine.models.layers.attention import Attention
from engine.models.layers.latent_attention import LatentAttention
from engine.models.layers.recurrent import GatedDelta
from engine.models.layers.short_convolution import ShortConvolution
from engine.models.precision import Precision
from engine.models.rope_spec import Rope
from tests.cuda.engines import cuda_engine
from tests.cuda.random_mixers import take_steps
from tests.engine.families import family_model
from tests.engine.harness import generate, worst_error
from tests.engine.towers import ImageModel

MIXERS = {
    "attention": Attention(2, 1, 16),
    "latent attention": LatentAttention(2, 16, None, 8, 8, Rope(1e4, 4)),
    "convolution": ShortConvolution(3),
    "gated delta": GatedDelta(Recurrence(True, 1, 1, 8, 8, 2, 8), 1e-6),
}
# The first step of each kind is captured and the second replayed: prompts in pieces of 8 rows, and decodes whole.
STEPS = [[(0, 0, 5), (1, 0, 2)], [(0, 5, 1), (1, 2, 1)], [(1, 3, 1), (2, 0, 3)], [(2, 3, 1), (0, 6, 1)]]


def rows_of(count):
    return Batch([Span([0], 0, [])] * count, SlabStorage(64))


@pytest.fixture
def in_pieces(card):
    """A back end that replays up to 2 rows as one graph, and up to 8 in pieces."""
    return CudaBackend(card, 0, 2, step_tokens=8)


@pytest.mark.parametrize("name", MIXERS)
def test_replaying_padded_pieces_changes_no_bit(in_pieces, name):
    launched = take_steps(in_pieces, MIXERS[name], Precision("float32"), STEPS, replay=False)
    replayed = take_steps(in_pieces, MIXERS[name], Precision("float32"), STEPS, replay=True)
    assert [step for step in launched if not torch.equal(launched[step], replayed[step])] == []


def test_the_sizes_end_at_the_budget_and_pad_a_long_chunk_by_at_most_a_quarter():
    assert [piece_sizes(tokens) for tokens in (0, 20, 64, 100)] == [[], [20], [32, 64], [32, 64, 100]]
    sizes = piece_sizes(1 << 20)
    assert len(sizes) < 24 and sizes[-1] == 4096
    assert all(size <= 1.25 * before for before, size in pairwise(sizes) if before >= 256)


@pytest.mark.parametrize("counts", [(2, 2, 2), (7, 3, 8)], ids=["one graph's size", "a prompt's size"])
def test_the_host_may_compute_between_two_pieces_of_any_step(in_pieces, device, counts):
    seen, runs = [], []

    def on_the_cpu(x):
        seen.append(len(x))
        return x.cpu().flip(0).to(device)  # which would bring any padding to the front

    def layers(_, inputs):
        runs.append(None)
        doubled = 2 * inputs[0]  # lives across both cuts
        first = in_pieces._host.call(on_the_cpu, doubled) + 1
        return inputs[0].copy_(in_pieces._host.call(on_the_cpu, 10 * first) + doubled)

    replayed = in_pieces.replayed(layers)
    for count in counts:
        x = torch.randint(99, (count, 4), device=device).float()
        assert torch.equal(replayed(rows_of(count), [x]), 22 * x + 10)
    assert seen == [count for count in counts for _ in range(2)]
    assert len(runs) == 2 and len(in_pieces._host._buffers) == 2  # one run and one capture; an input and a result


def test_padding_keeps_nothing_of_earlier_steps(in_pieces, device):
    seen = torch.zeros(8, 1, device=device)
    replayed = in_pieces.replayed(lambda _, inputs: seen.copy_(inputs[0]))
    for count in (7, 3, 5):
        replayed(rows_of(count), [torch.ones(count, 1, device=device)])
        assert seen.isnan().flatten().tolist() == [False] * count + [True] * (8 - count)


@pytest.mark.usefixtures("unchecked", "two_devices")
def test_a_prompts_unwanted_rows_skip_the_layers_that_only_read_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("engine.startup.gpu.warm_up", lambda *_: None)
    oracle, rows, call = family_model(tmp_path, "gemma4"), [], ReplayedLayers.__call__
    monkeypatch.setattr(ReplayedLayers, "__call__", lambda *each: rows.append(len(each[2][0])) or call(*each))
    engine, prompt = cuda_engine(tmp_path, max_num_seqs=1, max_num_batched_tokens=4), [5, 6, 7, 8, 9, 10, 11]
    [reply] = generate(engine, [(prompt, {"max_tokens": 1, "logprobs": 2})])
    assert rows == [4, 3, 1] and worst_error(oracle, prompt, reply) < 2e-3


def test_the_stand_in_for_graphs_notices_memory_that_has_moved_and_reads_by_the_host(in_pieces, card):
    if not card.interpreted:
        pytest.skip("a real graph would read the freed memory")
    norms = [Norm(torch.ones(4), 1e-6)]
    replayed = in_pieces.replayed(lambda _, inputs: in_pieces.norm(inputs[0], norms[0], add_to=inputs[0]))
    replayed(rows_of(1), [torch.ones(1, 4)])
    norms[0] = Norm(torch.ones(4), 1e-6)
    gc.collect()
    with pytest.raises(AssertionError, match="has been freed"):
        replayed(rows_of(1), [torch.ones(1, 4)])
    with pytest.raises(AssertionError, match="needs the host"):
        in_pieces.replayed(lambda _, inputs: inputs[0].mul_(inputs[0].sum().item()))(rows_of(1), [torch.ones(1, 4)])


@pytest.fixture
def events(monkeypatch):
    """The calls that a capture makes of torch's CUDA functions, which are stand-ins here."""
    events = []

    def stream(name):
        return SimpleNamespace(name=name, wait_stream=lambda other: events.append(f"{name} waits for {other.name}"))

    @contextlib.contextmanager
    def on(chosen):
        events.append(f"on {chosen.name}")
        try:
            yield
        finally:
            events.append("back")

    stand_in = SimpleNamespace(
        graph_pool_handle=lambda: "pool",
        Stream=lambda: stream("side"),
        current_stream=lambda: stream("main"),
        stream=on,
        synchronize=lambda: None,
        empty_cache=lambda: events.append("free"),
        CUDAGraph=lambda: SimpleNamespace(
            capture_begin=lambda pool, capture_error_mode: events.append(f"begin in {pool}"),
            capture_end=lambda: events.append("end"),
            replay=lambda: events.append("replay"),
        ),
    )
    monkeypatch.setattr(capture, "torch", SimpleNamespace(cuda=stand_in))
    return events


def test_the_pieces_are_captured_on_the_stream_that_warmed_them_up_and_into_one_pool(events):
    graphs = capture.GraphCapture()

    def launch():
        events.append("first")
        graphs.cut(lambda: events.append("host"))
        events.append("second")

    graphs(launch)()
    warm_up = ["side waits for main", "on side", "first", "host", "second", "free"]
    pieces = ["begin in pool", "first", "end", "begin in pool", "second", "end"]
    assert events == [*warm_up, *pieces, "back", "main waits for side", "replay", "host", "replay"]


def test_a_capture_that_fails_is_ended_so_that_the_stream_can_be_used_again(events):
    def launch():
        if "begin in pool" in events:
            raise MemoryError

    with pytest.raises(MemoryError):
        capture.GraphCapture()(launch)
    assert events[-4:] == ["begin in pool", "end", "back", "main waits for side"]


@pytest.mark.usefixtures("unchecked", "two_devices")
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_the_warm_up_ends_with_a_step_that_has_an_image(tmp_path, monkeypatch, family):
    """Its kernels are not run, since only which are launched matters."""
    from triton.runtime.jit import KernelInterface

    images, forward = [], Decoder.forward
    monkeypatch.setattr(KernelInterface, "__getitem__", lambda *_: lambda *_, **__: None)
    monkeypatch.setattr("engine.startup.warm_up._Rehearsal._draw", lambda *_: None)
    monkeypatch.setattr(CudaBackend, "score", lambda *_: list)
    monkeypatch.setattr(Decoder, "forward", lambda *each: images.append(len(each[1].images)) or forward(*each))
    engine = ImageModel(tmp_path, family).engine(
        device="cuda", max_num_seqs=1, max_num_batched_tokens=4, speculative="off"
    )
    assert engine.backend.step_sizes == [4] and engine.ready().tower_failure is None
    assert images == [0, 0, 1]  # a prompt, a decode, and the widest step
