"""Loads a model by the path that its spec names."""

from pathlib import Path

from cache.layout import LayerKind, LayerPlace
from engine.kernels.interface import Backend
from engine.models.decoder import Decoder
from engine.models.interface import Model
from engine.models.spec import DType, ModelSpec


def load_model(
    spec: ModelSpec,
    folder: Path,
    dtype: DType,
    context: int,
    layers: list[tuple[LayerKind, LayerPlace]],
    backend: Backend,
) -> Model:
    """`layers` says what each layer keeps in the cache, and where."""
    return Decoder(spec, folder, dtype, context, layers, backend)
