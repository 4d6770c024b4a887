"""Decides which of a model's layers each stage runs, and on which device. Needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from config.errors import StartupError
from engine.models.layers.attention import Attention
from engine.models.spec import ModelSpec

Device = Literal["cpu", "cuda"]


@dataclass(frozen=True)
class StagePlacement:
    """A run of whole layers, and where it runs."""

    layers: range
    device: Device


@dataclass(frozen=True)
class Placement:
    """A model's stages, in the order in which rows pass them. It is fixed at start.

    The first stage also has the embeddings, any vision tower, and any embedding or reranking model. The last has the
    output matrix, and any MTP head or draft model.
    """

    stages: tuple[StagePlacement, ...]


def place(spec: ModelSpec, device: Device, cuts: Sequence[int] = ()) -> Placement:
    """Puts the model on the device, with a further stage beginning at each layer in `cuts`."""
    if list(cuts) != sorted(set(cuts)):
        raise ValueError(f"cuts must ascend, but are {cuts}")
    for cut in cuts:
        if reason := cut_obstacle(spec, cut):
            raise StartupError(f"The {spec.family} model cannot be cut before layer {cut}, because {reason}.")
    bounds = [0, *cuts, len(spec.layers)]
    return Placement(tuple(StagePlacement(range(first, end), device) for first, end in pairwise(bounds)))


def cut_obstacle(spec: ModelSpec, cut: int) -> str | None:
    """Why no stage may begin at this layer, or None if one may. An MTP head counts as the layer after the last."""
    if spec.generic:
        return "it runs on the generic path"
    if spec.head_in_use and cut == len(spec.layers):
        return "its MTP head must stay with the last layer, which feeds it"
    if not 0 < cut < len(spec.layers):
        return f"it has {len(spec.layers)} layers, and each stage needs at least one"
    for index in range(cut, len(spec.layers)):
        mixer = spec.layers[index].mixer
        if isinstance(mixer, Attention) and mixer.source is not None and mixer.source < cut:
            return f"layer {index} reads the keys and values of layer {mixer.source}"
    return None
