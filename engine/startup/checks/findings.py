"""What all cases of the self-check share: their limits, their random inputs, and the record of what they found."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from config.errors import first_line

Random = Callable[..., torch.Tensor]  # from a shape


class KernelError(Exception):
    """A kernel failed, or gave a wrong result. The text names it."""


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What the worker can be asked for, and so what has to be checked."""

    step_tokens: int
    context: int
    dtype: torch.dtype  # of the model

    def rounding(self, *dtypes: torch.dtype) -> float:
        """The largest relative error of one rounding, to the coarsest of the model's type and these.

        float32 counts as float16, whose precision the tensor cores may give it.
        """
        return 2.0**-8 if torch.bfloat16 in (self.dtype, *dtypes) else 2.0**-11


@dataclass
class Findings:
    """What the cases that passed have shown."""

    cases: int = 0
    varying: dict[str, int] = field(default_factory=dict)  # by case, the fewest rows at which a row's bits changed

    def note_varying(self, name: str, rows: int) -> None:
        self.varying.setdefault(name, rows)

    def is_exact_up_to(self, rows: int) -> bool:
        return all(rows < least for least in self.varying.values())


def randoms() -> Random:
    """A function from a shape to normal random numbers, which gives the same series each time it is made."""
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator)


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Turns an error in the kernels into a `KernelError`. Running out of memory is no fault of theirs."""
    try:
        yield
    except (KernelError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # such as Triton finding no C compiler
        raise KernelError(f"{name} failed ({first_line(error)})") from error


def same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether two tensors of float32 are equal, NaN included."""
    return torch.equal(one.contiguous().view(torch.int32), other.contiguous().view(torch.int32))


def row_errors(found: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """The length of each row's error, as a share of the row's own. It is 0 where the expected row is not finite."""
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
    return torch.where(expected.isfinite().all(1), errors.nan_to_num(torch.inf), 0)
