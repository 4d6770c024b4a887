"""A gated convolution over the last few tokens, which the cache keeps in a rolling window."""

from typing import Any, ClassVar

from cache.layout import LayerKind, RollingKind
from engine.kernels.interface import ConvLayer
from engine.models.layers.kind import Floats, Kind, LoadedKind, Loader, Matrix, Tensors
from engine.models.precision import Precision


class ShortConvolution(Kind, frozen=True):
    """A mixer that convolves each channel over `taps` tokens, between two gates."""

    label: ClassVar[str] = "convolution layers"

    taps: int
    bias: bool = False

    def cache(self, hidden: int, precision: Precision, rollback: int) -> list[LayerKind]:
        return [RollingKind(4 * hidden, self.taps - 1, rollback)]

    def tensors(self, hidden: int) -> Tensors:
        bias: Tensors = {"taps_bias": Floats("taps", (hidden,), "bias")} if self.bias else {}
        return bias | {
            "taps": Floats("taps", (hidden, 1, self.taps)),
            "conv_input": Matrix({"conv_input": 3 * hidden}, hidden, self.bias),
            "conv_output": Matrix({"conv_output": hidden}, hidden, self.bias),
        }

    def row_floats(self, hidden: int) -> int:
        return 4 * hidden

    def load(self, loader: Loader) -> LoadedKind:
        backend = loader.backend
        project = loader.matrix("conv_input")
        taps = loader.floats("taps")
        kind, place = next(loader.places)
        assert isinstance(kind, RollingKind) and taps is not None
        layer = ConvLayer(taps[:, 0].T.contiguous(), loader.floats("taps_bias"), kind, place)

        def convolve(x: Any, norm: Any, batch: Any, side: Any) -> Any:
            return backend.short_conv(project(x, norm), layer, batch)

        return LoadedKind(inner=convolve, output=loader.matrix("conv_output"))
