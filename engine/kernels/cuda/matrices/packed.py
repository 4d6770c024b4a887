"""A matrix in device memory, as floats or with its codes and factors as they arrived.

A quantized one is one buffer of sections, each [outputs][...]. A code's low 8, 4 or 2 bits lie in one section and any
others in a second, so that no code straddles two 32-bit words.
"""

import struct
from dataclasses import dataclass, replace
from typing import Self

import torch

from engine.kernels.quantized_format import UNIT
from engine.kernels.weight import Quantized, Weight

FLOAT32, BFLOAT16, FLOAT16, INT8, FLOAT8 = range(1, 6)  # 0 is a factor that is absent
_KINDS = {None: 0, "float32": FLOAT32, "bfloat16": BFLOAT16, "float16": FLOAT16, "int8": INT8, "float8_e4m3fn": FLOAT8}
_KIND_BYTES = {0: 0, FLOAT32: 4, BFLOAT16: 2, FLOAT16: 2, INT8: 1, FLOAT8: 1}
_ALIGNMENT = 16


@dataclass(frozen=True)
class PackedLayout:
    """How a packed matrix lies in its buffer. The kernels are compiled for each such layout.

    A field that ends in `_at` is a section's first byte.
    """

    inputs: int
    floats: int = 0  # their kind, where the matrix is not quantized, and nothing else here counts
    padded: int = 0
    low_bits: int = 0
    high_bits: int = 0
    zero: int = 0
    fp8: bool = False
    tabled: bool = False
    table_0: int = 0  # four of the table's signed bytes in each
    table_1: int = 0
    table_2: int = 0
    table_3: int = 0
    block: int = 0
    blocks: int = 0
    group: int = 0
    groups: int = 0
    scale: int = 0
    offset: int = 0
    fine_scale: int = 0
    fine_offset: int = 0
    high_at: int = 0
    scales_at: int = 0
    offsets_at: int = 0
    fine_scales_at: int = 0
    fine_offsets_at: int = 0
    order_at: int = 0  # of int32s, or 0 where each column multiplies its own input


@dataclass(frozen=True)
class Packed:
    """A matrix on the device."""

    data: torch.Tensor
    layout: PackedLayout
    outputs: int
    address: torch.Tensor | None = None  # of `data`, on the device, for the kernels that take a quantized one alone

    @classmethod
    def of(cls, weight: Weight, device: torch.device) -> Self:
        if isinstance(weight, torch.Tensor):
            layout = PackedLayout(weight.shape[1], _KINDS[str(weight.dtype).removeprefix("torch.")])
            return cls(weight.to(device, copy=True).contiguous(), layout, len(weight))
        layout, data = _pack(weight, device)
        return cls(data, layout, weight.shape[0], torch.tensor([data.data_ptr()], device=device))

    def leading(self, outputs: int) -> Self:
        return replace(self, data=self.data[:outputs] if self.layout.floats else self.data, outputs=outputs)


def _pack(weight: Quantized, device: torch.device) -> tuple[PackedLayout, torch.Tensor]:
    """Packs a quantized matrix a piece at a time, so that it is never held whole with a byte for each code."""
    form = weight.format
    rows, inputs = weight.shape
    padded = -(-inputs // UNIT) * UNIT
    low = 1 << (form.bits.bit_length() - 1)  # the largest power of two among the bits
    high = form.bits - low
    block = form.block or padded
    blocks = -(-inputs // block)
    groups = -(-inputs // form.group)
    scale = _KINDS[form.scale]
    offset = _KINDS[form.offset]
    fine_scale = _KINDS[form.fine_scale]
    fine_offset = _KINDS[form.fine_offset]
    widths = [  # the bytes of a row in each section
        padded * low // 8,
        padded * high // 8,
        blocks * _KIND_BYTES[scale],
        blocks * _KIND_BYTES[offset],
        groups * _KIND_BYTES[fine_scale],
        groups * _KIND_BYTES[fine_offset],
    ]
    starts = [0]
    for width in widths:
        starts.append(starts[-1] + -(-rows * width // _ALIGNMENT) * _ALIGNMENT)
    _, high_at, scales_at, offsets_at, fine_scales_at, fine_offsets_at, end = starts
    order_bytes = 0 if weight.order is None else 4 * inputs
    data = torch.empty(end + order_bytes, dtype=torch.uint8, device=device)
    for first in weight.starts:
        stored, *factors = weight.piece(first)
        assert stored is not None
        codes = torch.nn.functional.pad(stored.to(device), (0, padded - inputs))
        planes = _plane(codes, low), _plane(codes >> low, high) if high else None
        for start, width, section in zip(starts, widths, [*planes, *factors], strict=False):
            if section is not None:
                data.narrow(0, start + first * width, len(codes) * width).copy_(_bytes(section))
    if weight.order is not None:
        data[end:] = _bytes(weight.order.int())
    table = struct.unpack("<4i", struct.pack("16b", *(form.table or [0] * 16)))
    layout = PackedLayout(
        inputs=inputs,
        padded=padded,
        low_bits=low,
        high_bits=high,
        zero=form.zero,
        fp8=form.fp8,
        tabled=bool(form.table),
        table_0=table[0],
        table_1=table[1],
        table_2=table[2],
        table_3=table[3],
        block=block,
        blocks=blocks,
        group=form.group,
        groups=groups,
        scale=scale,
        offset=offset,
        fine_scale=fine_scale,
        fine_offset=fine_offset,
        high_at=high_at,
        scales_at=scales_at,
        offsets_at=offsets_at,
        fine_scales_at=fine_scales_at,
        fine_offsets_at=fine_offsets_at,
        order_at=0 if weight.order is None else end,
    )
    return layout, data


def _plane(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Packs the lowest `bits` of each code, with the first code lowest in its byte."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=codes.device)
    return ((codes & ((1 << bits) - 1)).reshape(-1, len(shifts)) << shifts).sum(1, dtype=torch.uint8)


def _bytes(values: torch.Tensor) -> torch.Tensor:
    return values.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
