"""The module that native/module.cpp builds. An `Address` is that of a buffer, or 0 for none."""

from collections.abc import Sequence
from typing import TypeAlias

Address: TypeAlias = int
Norm: TypeAlias = tuple[Address, float]

def instruction_sets() -> list[str]: ...
def rotation(positions: Address, rows: int, frequencies: Address, half: int, scale: float, out: Address, /) -> None: ...

class Matrix:
    def __init__(self, bias: Address, dtype: int, gate: int, inputs: int, outputs: int, /) -> None: ...

class Attention:
    def __init__(
        self,
        heads: int,
        kv_heads: int,
        head_size: int,
        dtype: int,
        window: int,
        scale: float,
        softcap: float,
        query_norm: Norm,
        key_norm: Norm,
        /,
    ) -> None: ...

class Pages:
    def __init__(self, spans: Address, count: int, blocks: Address, addresses: Address, offset: int, /) -> None: ...

class Conv:
    def __init__(self, weight: Address, bias: Address, taps: int, channels: int, width: int, /) -> None: ...

class Windows:
    def __init__(self, rolls: Address, count: int, addresses: Address, offset: int, /) -> None: ...

class Device:
    def __init__(self, instruction_set: int, threads: int, /) -> None: ...
    def packed_bytes(self, matrix: Matrix, /) -> int: ...
    def pack(self, matrix: Matrix, source: Address, target: Address, /) -> None: ...
    def linear(self, matrix: Matrix, x: Address, rows: int, norm: Norm, out: Address, add: bool, /) -> None: ...
    def embed(self, matrix: Matrix, tokens: Address, rows: int, scale: float, out: Address, /) -> None: ...
    def norm(self, x: Address, rows: int, size: int, norm: Norm, out: Address, add: bool, /) -> None: ...
    def rope_and_store(self, layer: Attention, pages: Pages, qkv: Address, rotation: Address, dims: int, /) -> None: ...
    def attention(
        self, layer: Attention, pages: Pages, qkv: Address, out: Address, workspace: Address, floats: int, /
    ) -> None: ...
    def short_conv(self, layer: Conv, windows: Windows, bcx: Address, out: Address, /) -> None: ...
    def sample(
        self,
        logits: Address,
        width: int,
        vocabulary: int,
        draws: Sequence[tuple[int, float, int, float, float, int]],
        /,
    ) -> list[int]: ...
    def logprobs(
        self, logits: Address, width: int, vocabulary: int, asks: Sequence[tuple[int, int, int]], /
    ) -> list[tuple[float, list[tuple[int, float]]]]: ...
