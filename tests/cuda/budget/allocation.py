"""Simulates how much of a GPU's memory torch reserves for the weights of Qwen3-30B-A3B.

python -m tests.cuda.budget.allocation

The real loader packs made-up matrices onto torch's meta device, which has shapes and no memory. Each allocation and
release there is recorded, temporaries included, and replayed on a model of torch's allocator. Layers in the same
formats are loaded once and replayed for each.
"""

import itertools
import math
import weakref
from functools import cache
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from cache.layout import AttentionKind, LayerPlace
from engine.kernels.cuda.backend import CudaBackend
from engine.kernels.cuda.card import Card
from engine.kernels.interface import Routing
from engine.kernels.weight import Quantized
from engine.models.checkpoints.gguf.formats import FORMATS as GGUF_FORMATS
from engine.models.checkpoints.quantization.awq import Awq
from engine.models.families.llama import NAMES
from engine.models.families.qwen3_moe import EXPERT_NAMES
from engine.models.layers.attention import Attention
from engine.models.layers.dense import DenseMlp
from engine.models.layers.experts import Experts
from engine.models.precision import Precision
from engine.models.spec import Layer, ModelSpec
from engine.models.weight_cache import file_names
from engine.models.weights import Weights
from tests.cuda.budget.caching_allocator import CachingAllocator
from tests.cuda.random_inputs import random_quantized

FORMATS = ("Q4_K_M", "AWQ", "bfloat16")
SPEC = ModelSpec(
    family="qwen3_moe",
    dtype="bfloat16",
    context=40_960,
    vocab_size=151_936,
    hidden_size=2048,
    layers=(Layer(Attention(32, 4, 128, head_norms=True), Experts(DenseMlp(768), Routing(128, 8))),) * 48,
    names=NAMES | EXPERT_NAMES,
    tied_head=False,
)
_AWQ = Awq(name="AWQ 4-bit", bits=4, group=128, symmetric=False, scale="float16").format("float16", symmetric=False)
_META = torch.device("meta")


class Allocation(NamedTuple):
    """The device's memory once the weights are loaded."""

    weight_bytes: int  # as the plan counts them
    reserved_bytes: int  # once torch has returned what it can
    peak_bytes: int  # reserved while loading

    @property
    def lost_bytes(self):
        return self.reserved_bytes - self.weight_bytes

    @property
    def lost_share(self):
        return self.lost_bytes / self.weight_bytes


class _Part(NamedTuple):
    """What loading one part of the model does."""

    events: list  # each is an allocation's number and its size, which is None where it is released
    weight_bytes: int


def simulate_loading(name):
    """Returns the `Allocation` for one of `FORMATS`."""
    layers = [_has_more_bits(name, layer) for layer in range(len(SPEC.layers))]
    recorded = {more_bits: _record(name, more_bits, _load_layer) for more_bits in set(layers)}
    parts = [_record(name, False, _load_vocabulary), *(recorded[more_bits] for more_bits in layers)]
    allocator = CachingAllocator()
    for part in parts:
        blocks = {}
        for number, size in part.events:
            if size is None:
                allocator.free(blocks.pop(number))
            else:
                blocks[number] = allocator.allocate(size)
    allocator.empty_cache()
    return Allocation(sum(part.weight_bytes for part in parts), allocator.reserved_bytes, allocator.peak_bytes)


def _has_more_bits(name, layer):
    """Whether the layer's values and down matrices are Q6_K: an eighth at each end, and every third between."""
    eighth = len(SPEC.layers) // 8
    return name == "Q4_K_M" and (layer < eighth or layer >= 7 * eighth or (layer - eighth) % 3 == 2)


def _load_vocabulary(weights):
    matrices = weights.vocabulary(with_embeddings=True, with_output=True)
    return matrices, weights.outside_layers(file_names.FINAL_NORM).norm("final_norm")


def _load_layer(weights):
    loader = weights.layer(0)
    return [(loader.norm(f"{name}_norm"), kind.load(loader)) for name, kind in SPEC.layers[0].kinds.items()]


def _record(name, more_bits, load):
    checkpoint = _Checkpoint(name, more_bits)
    backend = CudaBackend(_MetaCard(_META, "no device", 2), 1 << 20, 1, graphs=False, dtype=torch.bfloat16)
    weights = Weights(SPEC, checkpoint, Precision("bfloat16"), [(AttentionKind(1), LayerPlace(0, 0))], backend)
    with _Recorder() as recorder:
        loaded = load(weights)
    events = list(recorder.events)
    del loaded  # which had to live until here
    return _Part(events, sum(checkpoint.sizes))


class _MetaCard(Card):
    interpreted = True  # so that nothing asks CUDA


class _Checkpoint:
    """Makes up each tensor in the format that it has in the published files, and notes its size."""

    mixes_floats = has_norm_offsets = False

    def __init__(self, name, more_bits):
        self.sizes = []
        self._name = name
        self._more_bits = more_bits

    def find(self, _ending):
        return None

    def __contains__(self, _name):
        return True

    def floats(self, _name, *shape):
        self.sizes.append(4 * math.prod(shape))
        return torch.zeros(shape)

    def matrix(self, name, rows, columns, _expert=None, _transposed=False):
        form = self._format(name)
        if form is None:
            self.sizes.append(2 * rows * columns)
            return torch.zeros((), dtype=torch.bfloat16).expand(rows, columns)
        self.sizes.append(rows * form.row_bytes(columns))
        return Quantized(form, (rows, columns), lambda start, stop: _codes(form, stop - start, columns))

    def _format(self, name):
        if self._name == "Q4_K_M":
            six = "lm_head" in name or (self._more_bits and ("v_proj" in name or "down_proj" in name))
            return GGUF_FORMATS["Q6_K" if six else "Q4_K"]
        return _AWQ if self._name == "AWQ" and ".layers." in name else None


@cache
def _codes(form, rows, columns):
    return random_quantized(form, rows, columns).read(0, rows)


class _Recorder(TorchDispatchMode):
    """Notes each storage that is made on the meta device, and its release."""

    def __init__(self):
        super().__init__()
        self.events = []
        self._numbers = itertools.count()
        self._live = weakref.WeakSet()
        self._results = {}  # the layout of each operation's result, since torch is slow to work it out

    def __torch_dispatch__(self, operation, _types, args=(), kwargs=None):
        result = self._run(operation, args, kwargs or {})
        for tensor in result if isinstance(result, list | tuple) else [result]:
            if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                self._note(tensor.untyped_storage())
        return result

    def _run(self, operation, args, kwargs):
        on_meta = args and isinstance(args[0], torch.Tensor) and args[0].is_meta
        if operation.is_view or not on_meta or operation is torch.ops.aten._unsafe_view.default:
            return operation(*args, **kwargs)
        if operation._schema.is_mutable:
            return args[0]
        key = operation, str(kwargs), *(_layout(each) if isinstance(each, torch.Tensor) else str(each) for each in args)
        if key not in self._results:
            self._results[key] = _layout(operation(*args, **kwargs))
        shape, strides, dtype = self._results[key]
        return torch.empty_strided(shape, strides, dtype=dtype, device=_META)

    def _note(self, storage):
        if storage.nbytes() and storage not in self._live:
            number = next(self._numbers)
            self._live.add(storage)
            self.events.append((number, storage.nbytes()))
            weakref.finalize(storage, self.events.append, (number, None))


def _layout(tensor):
    return tensor.shape, tensor.stride(), tensor.dtype


if __name__ == "__main__":
    for format_name in FORMATS:
        allocation = simulate_loading(format_name)
        print(
            f"{format_name}: {allocation.weight_bytes / 2**30:.2f} GiB of weights, "
            f"{allocation.lost_bytes / 2**20:,.0f} MiB lost ({allocation.lost_share:.2%}), "
            f"and {(allocation.peak_bytes - allocation.reserved_bytes) / 2**20:,.0f} MiB more while loading"
        )
