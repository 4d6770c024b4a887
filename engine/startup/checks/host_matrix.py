"""A matrix as the checkpoint gave it, of which the CPU widens only a few rows at a time."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

import torch

from engine.kernels.cuda.matrices.quantizing import quantized
from engine.kernels.interface import UNGATED, Activation
from engine.kernels.quantized_format import UNIT
from engine.kernels.reference.backend import activated
from engine.kernels.weight import Codes, Quantized, Weight

_PIECE_WEIGHTS = 1 << 22


@dataclass(frozen=True, eq=False)
class HostMatrix:
    """All that `Backend.linear` was given for one matrix."""

    weight: Weight | list[Weight]
    bias: torch.Tensor | None
    gate: Activation | None
    bits: int | None
    device: torch.device  # which quantizes floats to `bits`

    @property
    def parts(self) -> list[Weight]:
        """Its parts, with the values that the device holds."""
        given = self.weight if isinstance(self.weight, list) else [self.weight]
        return [
            _as_quantized(part, self.bits, self.device) if self.bits and isinstance(part, torch.Tensor) else part
            for part in given
        ]

    @property
    def inputs(self) -> int:
        return self.parts[0].shape[1]

    @property
    def rows(self) -> int:
        return sum(part.shape[0] for part in self.parts)

    @property
    def is_gated(self) -> bool:
        return self.gate is not None and self.gate not in UNGATED

    @property
    def outputs(self) -> int:
        return self.rows // 2 if self.is_gated else self.rows

    @property
    def dtypes(self) -> list[torch.dtype]:
        """Those of its parts that are floats."""
        return [part.dtype for part in self.parts if isinstance(part, torch.Tensor)]

    @property
    def signature(self) -> Hashable:
        """All that can decide which kernel multiplies it."""
        parts = tuple(
            (tuple(part.shape), part.dtype if isinstance(part, torch.Tensor) else (part.format, part.order is None))
            for part in self.parts
        )
        return parts, self.bias is None, self.gate

    @property
    def description(self) -> str:
        names = [
            str(part.dtype).removeprefix("torch.") if isinstance(part, torch.Tensor) else part.format.name
            for part in self.parts
        ]
        return f"{self.rows} by {self.inputs} in {' and '.join(dict.fromkeys(names))}"

    def read(self, first: int, stop: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns some rows in float32, and for each value the size of the terms that a kernel makes it of."""
        values = []
        sizes = []
        for part in self.parts:
            rows = part.shape[0]
            if first < rows and stop > 0:
                some = _some_rows(part, max(first, 0), min(stop, rows))
                values.append(some)
                sizes.append(_term_sizes(some, part))
            first -= rows
            stop -= rows
        return torch.cat(values), torch.cat(sizes)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        """Multiplies the rows as the reference back end would."""
        results = []
        for part in self.parts:
            rows = part.shape[0]
            step = max(1, _PIECE_WEIGHTS // self.inputs // UNIT) * UNIT
            results += [x @ _some_rows(part, first, min(first + step, rows)).T for first in range(0, rows, step)]
        y = torch.cat(results, dim=1)
        if self.bias is not None:
            y += self.bias.cpu()
        return y if self.gate is None else activated(y, self.gate)


def _as_quantized(weight: torch.Tensor, bits: int, device: torch.device) -> Quantized:
    """Returns the codes that loading made. They are made again in the same pieces, so that they round alike."""
    on_device = quantized(weight, bits, device)
    step = on_device.starts.step

    def read(start: int, stop: int) -> Codes:
        first = start - start % step
        pieces = [on_device.piece(at) for at in range(first, stop, step)]
        return Codes._make(
            None if field[0] is None else torch.cat(field)[start - first : stop - first].cpu()
            for field in zip(*pieces, strict=True)
        )

    return replace(on_device, read=read)


def _some_rows(part: Weight, first: int, stop: int) -> torch.Tensor:
    """Returns the values of these rows, as a copy in float32."""
    if isinstance(part, torch.Tensor):
        return part[first:stop].to("cpu", torch.float32, copy=True)
    start = first - first % UNIT  # where reading may begin
    shifted = replace(
        part, shape=(stop - start, part.shape[1]), read=lambda low, high: part.read(start + low, start + high)
    )
    return shifted.widened(torch.float32)[first - start :]


def _term_sizes(values: torch.Tensor, part: Weight) -> torch.Tensor:
    """A value with an offset is a difference of two terms, each as large as the largest value that shares them."""
    if not isinstance(part, Quantized) or part.format.offset is None:
        return values.abs()
    form = part.format
    inputs = values.shape[1]
    span = form.group if form.fine_offset else form.block or inputs
    order = torch.arange(inputs) if part.order is None else part.order.long()
    stored = torch.nn.functional.pad(values[:, order].abs(), (0, -inputs % span))
    sizes = torch.empty_like(values)
    sizes[:, order] = stored.view(len(values), -1, span).amax(2).repeat_interleave(span, 1)[:, :inputs]
    return sizes
