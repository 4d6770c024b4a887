"""The cases for a loaded matrix: its products with each epilogue that the model uses, and its lookup of rows."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from engine.kernels.interface import Linear, Norm
from engine.kernels.reference.backend import ReferenceBackend, activated
from engine.startup.checks.findings import Limits, randoms
from engine.startup.checks.host_matrix import HostMatrix
from engine.startup.checks.row_cases import ROWS, Pick, RowCase, allowed_by_size

_STRIP = 32  # neighbouring outputs
_MOST_STRIPS = 32
_SAMPLED_WEIGHTS = 1 << 22
# How many roundings of its terms' length a sum may be off. Sound kernels are off by less than one, as a rule.
_ROUNDINGS = 6
_LEAST_NORMAL = torch.finfo(torch.float16).tiny


class Call(NamedTuple):
    """One way in which a model multiplies by a matrix."""

    dtype: torch.dtype  # of the rows
    normed: bool
    adds: bool


@dataclass
class Uses:
    """All that a model does with the matrices of one signature."""

    calls: dict[Call, Norm | None] = field(default_factory=dict)  # each with one of the model's norms
    lookups: set[float] = field(default_factory=set)  # their scales
    leading: int | None = None  # a count of first outputs that it asked for


class MatrixSample:
    """A packed matrix, and a copy of some of its rows: strips from the first output to the last."""

    def __init__(self, linear: Linear, matrix: HostMatrix) -> None:
        self.uses = Uses()
        self._linear = linear
        self._description = matrix.description
        self._inputs = matrix.inputs
        self._row_floats = max(matrix.rows, matrix.inputs)
        self._gate = matrix.gate
        self._is_gated = matrix.is_gated
        self._dtypes = matrix.dtypes
        strips = _strips(matrix.outputs, matrix.inputs)
        self._outputs = matrix.outputs
        self._columns = torch.tensor([column for strip in strips for column in strip])
        if matrix.is_gated:
            strips += [range(strip.start + matrix.outputs, strip.stop + matrix.outputs) for strip in strips]
        pieces = [matrix.read(strip.start, strip.stop) for strip in strips]
        self._values = torch.cat([values for values, _ in pieces])
        self._term_sizes = torch.cat([sizes for _, sizes in pieces])
        rows = [row for strip in strips for row in strip]
        self._bias = torch.zeros(len(rows)) if matrix.bias is None else matrix.bias.cpu().float()[rows]

    def cases(self, limits: Limits, device: torch.device) -> Iterator[RowCase]:
        """A case for each use. A matrix that has none yet, as in a vision tower, is multiplied plainly."""
        uses = self.uses
        plain = Call(torch.float32, normed=False, adds=False)
        calls = uses.calls if uses.calls or uses.lookups else {plain: None}
        name = f"a matrix of {self._description}"
        for call, norm in calls.items():
            yield self._product(name, self._linear, self._outputs, call, norm, limits, device)
        if uses.leading:
            leading = self._linear.leading(uses.leading)
            yield self._product(f"the first outputs of {name}", leading, uses.leading, plain, None, limits, device)
        for scale in uses.lookups:
            yield self._lookup(scale, limits)

    def _product(
        self,
        name: str,
        linear: Linear,
        outputs: int,
        call: Call,
        norm: Norm | None,
        limits: Limits,
        device: torch.device,
    ) -> RowCase:
        random = randoms()
        x = random(ROWS, self._inputs).to(call.dtype)
        multiplied = x.float()
        if norm:
            multiplied = ReferenceBackend().norm(multiplied, Norm(norm.weight.cpu(), norm.eps))
        expected, allowed = self._expect(multiplied, limits.rounding(call.dtype, *self._dtypes))
        if torch.float16 in (limits.dtype, *self._dtypes):
            allowed = allowed.masked_fill(expected.abs() + allowed > torch.finfo(torch.float16).max, torch.inf)
        kept = self._columns < outputs
        expected = expected[:, kept]
        allowed = allowed[:, kept]
        columns = self._columns[kept].to(device)
        residual = None
        if call.adds:
            residual = random(ROWS, outputs) * expected.abs().nanmedian()
            expected = expected + residual[:, self._columns]
            allowed = allowed + torch.finfo(torch.float32).eps * expected.abs()

        def run(pick: Pick) -> torch.Tensor:
            if residual is None:
                return linear(pick(x), norm)[:, columns]
            target = pick(residual)
            linear(pick(x), norm, target)
            return target[:, columns]

        return RowCase(name=name, run=run, expected=expected, allowed=allowed, row_floats=self._row_floats)

    def _expect(self, x: torch.Tensor, rounding: float) -> tuple[torch.Tensor, torch.Tensor]:
        """The sampled outputs for these rows, and how far rounding can move each."""
        sums = x @ self._values.T + self._bias
        # float16 holds tiny weights, factors and results only to a fixed step.
        terms = (x.square() @ self._term_sizes.square().clamp(min=_LEAST_NORMAL**2).T).sqrt()
        slack = _ROUNDINGS * rounding * (terms + self._bias.abs())
        expected = sums
        allowed = slack
        if self._gate:
            expected = activated(sums, self._gate)
            opposed = slack.clone()
            if self._is_gated:
                opposed[:, len(self._columns) :] *= -1
            corners = [activated(sums + shift, self._gate) for shift in (slack, -slack, opposed, -opposed)]
            allowed = (torch.stack(corners) - expected).abs().amax(0)
            allowed += rounding * expected.abs().nanmean(1, keepdim=True)  # where the activation is flat
        return expected, allowed + rounding * (4 * expected.abs() + _LEAST_NORMAL)

    def _lookup(self, scale: float, limits: Limits) -> RowCase:
        places = torch.linspace(0, len(self._columns) - 1, ROWS).long()
        tokens = self._columns[places].int()
        expected = self._values[places] * scale
        return RowCase(
            name=f"the embeddings of {self._description}",
            run=lambda pick: self._linear.embed(pick(tokens), scale),
            expected=expected,
            allowed=allowed_by_size(self._term_sizes[places] * scale, 4 * limits.rounding(*self._dtypes)),
            row_floats=self._inputs,
        )


def _strips(outputs: int, inputs: int) -> list[range]:
    """The outputs to compare: all of a small matrix's, and otherwise strips that are spread over it evenly."""
    count = max(2, min(_MOST_STRIPS, _SAMPLED_WEIGHTS // inputs // _STRIP))
    if outputs <= count * _STRIP:
        return [range(outputs)]
    firsts = [index * (outputs - _STRIP) // (count - 1) for index in range(count)]
    return [range(first, first + _STRIP) for first in firsts]
