"""The native CPU kernels. This module owns their buffers; the arithmetic is in native/."""

import torch

from cache.storage import allocate
from engine.kernels import _native
from engine.kernels.batch import Batch
from engine.kernels.gather import gather_attention
from engine.kernels.interface import Activation, AttentionLayer, ConvLayer, Draw, Norm
from engine.messages import Logprob

_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_GATES = {None: 0, "silu": 1, "gelu_tanh": 2}
_ARENA_BYTES = 256 << 20


def _address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _norm(norm: Norm | None) -> tuple[int, float]:
    return (0, 0.0) if norm is None else (norm.weight.data_ptr(), norm.eps)


class WeightArena:
    """Lays matrices end to end, so that huge pages cover them all and none is left half empty."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> torch.Tensor:
        size = -(-size // 64) * 64
        if size > len(self._rest):
            self._rest = allocate(max(size, _ARENA_BYTES))
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken


class CpuLinear:
    def __init__(
        self,
        device: _native.Device,
        arena: WeightArena,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        gate: Activation | None,
    ) -> None:
        weight = weight.contiguous()
        self._device = device
        self._inputs, self._outputs = weight.shape[1], weight.shape[0] // (2 if gate else 1)
        self._bias = None if bias is None else bias.to(torch.float32, copy=True)
        self._matrix = _native.Matrix(
            _address(self._bias), _DTYPES[weight.dtype], _GATES[gate], self._inputs, self._outputs
        )
        self._packed = arena.take(device.packed_bytes(self._matrix))
        device.pack(self._matrix, weight.data_ptr(), self._packed.data_ptr())

    def __call__(self, x: torch.Tensor, norm: Norm | None = None, add_to: torch.Tensor | None = None) -> torch.Tensor:
        rows = x.shape[0]
        out = torch.empty(rows, self._outputs) if add_to is None else add_to
        self._device.linear(self._matrix, x.data_ptr(), rows, _norm(norm), out.data_ptr(), add_to is not None)
        return out

    def embed(self, tokens: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
        out = torch.empty(len(tokens), self._inputs)
        self._device.embed(self._matrix, tokens.data_ptr(), len(tokens), scale, out.data_ptr())
        return out


class CpuBackend:
    name = "cpu"

    def __init__(self, instruction_set: str, threads: int, reserve_bytes: int, fused: bool = True) -> None:
        self.launches = {"fused": 0, "gather": 0}
        self.workspace = torch.zeros(reserve_bytes // 4)
        self._device = _native.Device(_native.instruction_sets().index(instruction_set), threads)
        self._fused = fused
        self._arena = WeightArena()
        self._layers: dict[AttentionLayer, _native.Attention] = {}

    def linear(
        self, weight: torch.Tensor, bias: torch.Tensor | None = None, gate: Activation | None = None
    ) -> CpuLinear:
        return CpuLinear(self._device, self._arena, weight, bias, gate)

    def norm(self, x: torch.Tensor, norm: Norm, add_to: torch.Tensor | None = None) -> torch.Tensor:
        out = torch.empty_like(x) if add_to is None else add_to
        self._device.norm(x.data_ptr(), x.shape[0], x.shape[1], _norm(norm), out.data_ptr(), add_to is not None)
        return out

    def rotation(self, positions: torch.Tensor, frequencies: torch.Tensor, scale: float) -> torch.Tensor:
        rows, half = len(positions), len(frequencies)
        out = torch.empty(rows, 2 * half)
        _native.rotation(positions.data_ptr(), rows, frequencies.data_ptr(), half, scale, out.data_ptr())
        return out

    def rope_and_store(
        self, qkv: torch.Tensor, rotation: torch.Tensor | None, layer: AttentionLayer, batch: Batch
    ) -> None:
        table, dims = (0, 0) if rotation is None else (rotation.data_ptr(), rotation.shape[1])
        self._device.rope_and_store(self._layer(layer), _pages(layer, batch), qkv.data_ptr(), table, dims)

    def attention(self, qkv: torch.Tensor, layer: AttentionLayer, batch: Batch) -> torch.Tensor:
        self.launches["fused" if self._fused else "gather"] += 1
        if not self._fused:
            return gather_attention(qkv, layer, batch)
        out = torch.empty(qkv.shape[0], layer.heads * layer.head_size)
        workspace = self.workspace.data_ptr(), self.workspace.numel()
        self._device.attention(self._layer(layer), _pages(layer, batch), qkv.data_ptr(), out.data_ptr(), *workspace)
        return out

    def short_conv(self, bcx: torch.Tensor, layer: ConvLayer, batch: Batch) -> torch.Tensor:
        taps, channels = layer.weight.shape
        conv = _native.Conv(layer.weight.data_ptr(), _address(layer.bias), taps, channels, layer.kind.width)
        rolls, addresses = batch.rolls(layer.place.group).data_ptr(), batch.storage.addresses.data_ptr()
        windows = _native.Windows(rolls, len(batch.spans), addresses, layer.place.offset)
        out = torch.empty(bcx.shape[0], channels)
        self._device.short_conv(conv, windows, bcx.data_ptr(), out.data_ptr())
        return out

    def sample(self, logits: torch.Tensor, vocabulary: int, draws: list[Draw]) -> list[int]:
        return self._device.sample(logits.data_ptr(), logits.shape[1], vocabulary, draws)

    def logprobs(self, logits: torch.Tensor, vocabulary: int, asks: list[tuple[int, int, int]]) -> list[Logprob]:
        answers = self._device.logprobs(logits.data_ptr(), logits.shape[1], vocabulary, asks)
        return [Logprob(value, top) for value, top in answers]

    def _layer(self, layer: AttentionLayer) -> _native.Attention:
        if (native := self._layers.get(layer)) is None:
            native = self._layers[layer] = _native.Attention(
                layer.heads,
                layer.kv_heads,
                layer.head_size,
                _DTYPES[layer.dtype],
                layer.window or 0,
                layer.scale,
                layer.softcap or 0.0,
                _norm(layer.query_norm),
                _norm(layer.key_norm),
            )
        return native


def _pages(layer: AttentionLayer, batch: Batch) -> _native.Pages:
    pages, addresses = batch.pages(layer.place.group), batch.storage.addresses.data_ptr()
    return _native.Pages(
        pages.spans.data_ptr(), len(batch.spans), pages.blocks.data_ptr(), addresses, layer.place.offset
    )
