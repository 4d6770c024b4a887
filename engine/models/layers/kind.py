"""What every kind of mixer and of MLP provides. No kind imports torch, since the front end plans with them."""

from collections.abc import Callable, Iterator, Mapping
from itertools import groupby
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple, Protocol

import msgspec

from cache.layout import LayerKind, LayerPlace
from engine.kernels.interface import Activation, Backend, Linear, Norm, Projection
from engine.models.precision import Precision
from engine.models.rope_spec import Rope

if TYPE_CHECKING:
    import torch

    from engine.kernels.batch import Batch


class Matrix(NamedTuple):
    """Tensors that are multiplied as one. A tensor is known by its role, which a family maps to a checkpoint's name."""

    rows: dict[str, int]  # of each role
    columns: int
    bias: bool = False
    gate: Activation | None = None
    use: Literal["attention_input", "mlp_input", "mlp_output", "heads", "table"] | None = None
    heads: int = 1  # where a family interleaves roles in one tensor, they take this many turns
    experts: int = 0  # it stands for this many matrices of one shape

    @property
    def widened(self) -> bool:
        """It is cut up and partly transposed, so it cannot keep the quantization that it arrives in."""
        return self.use == "heads" and not self.experts

    def stored(self, names: Mapping[str, str]) -> list[tuple[str, list[int]]]:
        """Each module that holds some of it, with the rows of the roles that are fused there."""
        return [(name, [self.rows[role] for role in roles]) for name, roles in groupby(self.rows, names.__getitem__)]


class Floats(NamedTuple):
    """A small tensor that stays in float32."""

    role: str
    shape: tuple[int, ...]
    ending: str = "weight"  # empty where the role's name is that of the tensor itself

    def name(self, names: Mapping[str, str]) -> str:
        return f"{names[self.role]}.{self.ending}" if self.ending else names[self.role]


Tensors = dict[str, Matrix | Floats]


class Loader(Protocol):
    """Reads what one layer has declared, by its key in `Tensors`. What it has not declared is None."""

    backend: Backend
    cache_dtype: "torch.dtype"
    places: Iterator[tuple[LayerKind, LayerPlace]]  # one for each thing that `cache` listed

    def place(self, source: int | None = None) -> LayerPlace:
        """The next of `places`, or the one that the layer `source` took."""

    def matrix(self, key: str) -> Projection:
        """With what any adapters add to it."""

    def table(self, key: str) -> Linear: ...

    def stack(self, key: str) -> list[Linear]:
        """One for each of the matrix's experts."""

    def cut(self, key: str, rows: int) -> tuple[list[Linear], list[Linear]]:
        """The first rows of each of the matrix's heads, transposed, and the others."""

    def float_matrix(self, *keys: str, bias: str = "") -> Linear:
        """The rows of these `Floats`, multiplied in float32."""

    def floats(self, key: str) -> "torch.Tensor | None": ...

    def norm(self, key: str) -> Norm | None: ...


# What a step has for each row besides the residual: the rotation of each RoPE, and perhaps inputs for each layer.
SideInputs = Mapping[Rope | str | None, "torch.Tensor"]


class Output(Protocol):
    def __call__(self, x: "torch.Tensor", *, add_to: "torch.Tensor | None" = None) -> "torch.Tensor": ...


class Loaded(NamedTuple):
    """A kind with its weights. `inner` must make the same back-end calls for every batch: see `Backend.replayed`."""

    inner: Callable[
        ["torch.Tensor", Norm | None, "Batch", SideInputs], "torch.Tensor"
    ]  # from the residual and its norm
    output: Output  # from `inner` back to the residual
    # The part of `inner` that writes to the cache, for an MTP head.
    store: Callable[["torch.Tensor", Norm | None, "Batch", SideInputs], object] | None = None


class Kind(msgspec.Struct, frozen=True, tag=True):
    label: ClassVar[str]  # as back ends declare it, and refusals name it
    normed: ClassVar[bool] = True  # its input passes a norm

    @property
    def labels(self) -> list[str]:
        """All that a back end must have to run it."""
        return [self.label]

    def fault(self) -> str | None:
        """Why the kernels, which trust their sizes, cannot take it."""
        return None

    def cache(self, hidden: int, precision: Precision, rollback: int) -> list[LayerKind]:
        """What it keeps for a sequence, where up to `rollback` tokens may be taken back."""
        return []

    def tensors(self, hidden: int) -> Tensors:
        return {}

    def row_floats(self, hidden: int) -> int:
        """The activations of one token."""
        raise NotImplementedError

    def scratch_bytes(self, context: int) -> int:
        """What a step needs besides, which does not grow with its tokens."""
        return 0

    def load(self, loader: Loader) -> Loaded:
        raise NotImplementedError("only the generic path runs this kind")
