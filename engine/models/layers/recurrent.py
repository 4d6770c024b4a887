"""Gated delta and Mamba-2 layers, which keep a state of one size in place of keys and values."""

from collections.abc import Sequence
from typing import ClassVar

from cache.layout import LayerKind, RecurrentKind
from engine.kernels.interface import Norm, RecurrentLayer
from engine.kernels.recurrence import MOST_TAPS, Recurrence
from engine.models.layers.kind import Floats, Kind, Loaded, Loader, Matrix, Tensors
from engine.models.precision import Precision

_UNLIMITED = 3e38  # a config's infinity, as a float32 that JSON can hold


class _Recurrent(Kind, frozen=True):
    shape: Recurrence
    norm_eps: float
    bias: bool = False
    taps_bias: bool = False
    log_rates: bool = True  # the checkpoint has log(-rate), as transformers does. A GGUF has the rate.

    def fault(self) -> str | None:
        shape, (least, most) = self.shape, self.shape.step_limits
        if min(shape.key_heads, shape.value_heads, shape.key_size, shape.value_size) < 1:
            return f"its {self.label} have no heads, or heads of no size"
        if shape.value_heads % shape.key_heads:
            among = f"{shape.key_heads} {'key heads' if shape.delta else 'groups'}"
            return f"the {shape.value_heads} value heads of its {self.label} do not divide among their {among}"
        if not 1 <= shape.taps <= MOST_TAPS:
            return f"its {self.label} convolve {shape.taps} tokens, and the kernels take from 1 to {MOST_TAPS}"
        if shape.norm_size < 1 or shape.values % shape.norm_size:
            return f"the {shape.values} values of its {self.label} do not divide into norms of {shape.norm_size}"
        return None if least <= most else f"its time steps are limited to the empty range from {least} to {most}"

    def cache(self, hidden: int, precision: Precision, rollback: int) -> list[LayerKind]:
        return [RecurrentKind(self.shape.state_bytes(rollback), rollback)]

    def row_floats(self, hidden: int) -> int:
        return 2 * (self.shape.input_floats + self.shape.values)

    def load(self, loader: Loader) -> Loaded:
        backend, project, (kind, place) = loader.backend, loader.matrix("state_input"), next(loader.places)
        taps, rates, step_bias, norm = map(loader.floats, ("taps", "rates", "step_bias", "state_norm"))
        assert isinstance(kind, RecurrentKind)
        assert taps is not None and rates is not None and step_bias is not None and norm is not None
        layer = RecurrentLayer(
            self.shape,
            place,
            kind.rollback,
            taps[:, 0].T.contiguous(),
            loader.floats("taps_bias"),
            -rates.exp() if self.log_rates else rates,
            step_bias,
            loader.floats("skip"),
            Norm(norm.flatten().repeat(self.shape.values // norm.numel()), self.norm_eps),
        )
        return Loaded(
            lambda x, norm, batch, _: backend.recur(project(x, norm), layer, batch), loader.matrix("state_output")
        )

    def _tensors(self, hidden: int, rows: dict[str, int], *norm_shape: int) -> Tensors:
        shape, heads = self.shape, (self.shape.value_heads,)
        bias: Tensors = {"taps_bias": Floats("taps", (shape.channels,), "bias")} if self.taps_bias else {}
        return bias | {
            "state_input": Matrix(rows, hidden, self.bias, heads=shape.key_heads),
            "taps": Floats("taps", (shape.channels, 1, shape.taps)),
            "rates": Floats("rates", heads, ""),
            "step_bias": Floats("step_bias", heads, ""),
            "state_norm": Floats("state_norm", norm_shape),
            "state_output": Matrix({"state_output": hidden}, shape.values, self.bias),
        }


class GatedDelta(_Recurrent, frozen=True):
    label: ClassVar[str] = "gated delta layers"

    def tensors(self, hidden: int) -> Tensors:
        keys, values, heads = self.shape.keys, self.shape.values, self.shape.value_heads
        rows = {"state_query": keys, "state_key": keys, "state_value": values, "state_gate": values}
        return self._tensors(hidden, rows | {"strengths": heads, "steps": heads}, self.shape.value_size)


class Mamba2(_Recurrent, frozen=True):
    label: ClassVar[str] = "Mamba-2 layers"

    norm_rows: bool = False  # the norm's weights are stored with a row for each group, as in a GGUF

    def tensors(self, hidden: int) -> Tensors:
        shape = self.shape
        rows = {"state_input": shape.values + shape.input_floats}
        norm = (shape.key_heads, shape.norm_size) if self.norm_rows else (shape.values,)
        return self._tensors(hidden, rows, *norm) | {"skip": Floats("skip", (shape.value_heads,), "")}


def mamba_shape(
    groups: int, heads: int, state_size: int, head_size: int, taps: int, limits: Sequence[float] | None = None
) -> Recurrence:
    """From Mamba-2's own terms. Each group is normed by itself."""
    least, most = (min(float(limit), _UNLIMITED) for limit in limits or (0, _UNLIMITED))
    norm_size = heads * head_size // max(groups, 1)
    return Recurrence(False, groups, heads, state_size, head_size, taps, norm_size, step_limits=(least, most))


def mamba_names(module: str) -> dict[str, str]:
    """Every family keeps the names of Mamba-2's first code."""
    own = {"state_input": "in_proj", "taps": "conv1d", "rates": "A_log", "step_bias": "dt_bias", "skip": "D"}
    own |= {"state_norm": "norm", "state_output": "out_proj"}
    return {role: f"{module}.{name}" for role, name in own.items()}
