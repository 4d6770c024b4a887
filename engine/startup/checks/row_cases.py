"""Checks a kernel whose rows do not depend on one another, at every height of batch.

The CPU computes only a few different rows. A wider batch repeats them, so that each copy must give the same result.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from engine.startup.checks.findings import Findings, KernelError, Limits, blaming, same_bits

ROWS = 13  # a prime, so that copies of a row lie at every place of a tile
_MOST_FLOATS = 1 << 26  # in the widest tensor of a batch
# Of the errors' root mean square to what one value may be off. Rounding stays below, and a small bias does not.
_USUAL_SHARE = 0.25

Pick = Callable[[torch.Tensor], torch.Tensor]  # lays a host tensor's `ROWS` rows out as a batch on the device


@dataclass(frozen=True, kw_only=True)
class RowCase:
    """One way to call a kernel, and what the CPU makes of its `ROWS` rows."""

    name: str
    run: Callable[[Pick], torch.Tensor]
    expected: torch.Tensor
    allowed: torch.Tensor  # how far each value may be off
    row_floats: int  # in the kernel's widest tensor


def check_rows(case: RowCase, limits: Limits, device: torch.device, findings: Findings) -> None:
    """Raises KernelError unless the case is right at every height. It notes if a row's bits depend on the height."""
    known = torch.empty(0, case.expected.shape[1], device=device)  # each row's first result
    for rows in _heights(min(limits.step_tokens, _MOST_FLOATS // case.row_floats)):
        picks = (torch.arange(rows) % ROWS).to(device)
        with blaming(case.name):
            found = case.run(lambda values, picks=picks: values.to(device)[picks]).float()  # type: ignore[misc]
            has_new_rows = len(known) < min(rows, ROWS)
            known = torch.cat([known, found[len(known) : ROWS]])
            is_exact = same_bits(found, known[picks])
        if not is_exact:
            findings.note_varying(case.name, rows)
        if (has_new_rows or not is_exact) and not _is_close(found, case, picks):
            count = "1 row" if rows == 1 else f"{rows} rows"
            raise KernelError(f"the result of {case.name} differs from the reference, at {count}")
    findings.cases += 1


def allowed_by_size(expected: torch.Tensor, share: float) -> torch.Tensor:
    """A share of each value's size, of its row's and of its column's: a sum that cancels keeps its terms' errors."""
    squares = expected.square()
    return share * (squares + squares.nanmean(0, keepdim=True) + squares.nanmean(1, keepdim=True)).sqrt()


def _heights(most: int) -> Iterator[int]:
    """One row, each different row, and then one more than each power of two: there tiles and splits change."""
    yield 1
    if most > 1:
        yield min(most, ROWS)
    power = 16
    while power < most:
        yield power + 1
        power *= 2


def _is_close(found: torch.Tensor, case: RowCase, picks: torch.Tensor) -> bool:
    """Whether each value is within its bounds, and the batch well within. What overflows on the CPU does not count."""
    expected = case.expected.to(found.device)[picks]
    allowed = case.allowed.to(found.device)[picks]
    shares = (found - expected).abs() / allowed.clamp(min=1e-30)
    shares = torch.where(expected.isfinite() & allowed.isfinite(), shares, 0)
    return bool((shares <= 1).all()) and bool(shares.square().mean() <= _USUAL_SHARE**2)
