"""Keeps a checkpoint's quantized matrices from transformers, which gets stand-ins that take no memory."""

import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from config.errors import StartupError
from engine.kernels.weight import Weight
from engine.models.checkpoints.safetensors import Safetensors
from engine.models.generic.naming import Destination, Naming
from engine.models.generic.packing import ReadParts, matrices, stand_in
from engine.models.refusals import refusal

_EXPERT_INDEX = re.compile(r"(?<=\.)\d+(?=\.[^.]+\.weight$)")
_ACTIVATION_SCALES = re.compile(r"(.*\.(act|act_fn|activation_fn|gelu_impl))\.scales")


def split_checkpoint(
    empty: Any, checkpoint: Safetensors, folder: Path, renames: dict[str, str], dtype: torch.dtype
) -> tuple[dict[str, torch.Tensor], dict[str, ReadParts]]:
    """Returns the tensors that transformers is to load, and a reader for each parameter that gets a stand-in.

    `empty` is the model on the meta device.
    """
    naming = Naming(empty, renames or None)
    sources = defaultdict[str, dict[str, Destination]](dict)  # the checkpoint's tensors for each parameter
    for name in checkpoint.names:
        if destination := naming.destination(name):
            sources[destination.parameter][name] = destination
    packed = {matrix.name: matrix for matrix in matrices(empty)}
    parameters = empty.state_dict()
    tensors: dict[str, torch.Tensor] = {}
    readers: dict[str, ReadParts] = {}
    for parameter, parts in sources.items():
        first, destination = next(iter(parts.items()))
        shape = parameters[parameter].shape
        if not any(name in checkpoint.quantized or ".switch_mlp." in name for name in parts):
            tensors |= {name: checkpoint.tensor(name) for name in parts}
        elif destination.rearranged or (parameter not in packed and len(shape) != 2):
            raise refusal(empty.config.model_type, f"its code takes {first} in a form that cannot stay quantized")
        elif parameter in packed:
            names = {each.part: name for name, each in parts.items()}
            if len(names) < destination.parts:
                raise StartupError(f"The checkpoint in {folder} has {first}, but not the rest of {parameter}.")
            tensors[parameter] = stand_in(shape, dtype)
            rows, inputs = shape[-2:]
            if packed[parameter].transposed:
                rows, inputs = inputs, rows
            in_order = [names[part] for part in sorted(names)]
            readers[parameter] = partial(
                _read, checkpoint, in_order, (*shape[:-2], rows, inputs), destination.one_expert
            )
        else:  # a router, or another small matrix that the model's code multiplies by itself
            weight = checkpoint.matrix(first, *shape)
            tensors[first] = weight if isinstance(weight, torch.Tensor) else weight.widened(torch.float32)
    return tensors, readers


def scale_activations(model: Any, checkpoint: Safetensors) -> None:
    """Divides activations by AWQ's scales, in the MLPs that have no gate to take those up."""
    for found in filter(None, map(_ACTIVATION_SCALES.fullmatch, checkpoint.names)):
        try:
            activation = model.get_submodule(found[1])
        except AttributeError as error:
            raise refusal(model.config.model_type, f"its code has no place for {found[0]}") from error
        activation.register_buffer("scales", checkpoint.tensor(found[0]))
        activation.register_forward_hook(lambda module, _, output: output / module.scales)


def _read(checkpoint: Safetensors, names: list[str], shape: tuple[int, ...], apart: bool, expert: int) -> list[Weight]:
    """Reads the parts of one expert's matrix. With `apart`, each expert has tensors of its own."""
    rows = shape[-2] // len(names)
    inputs = shape[-1]
    if apart:
        return [checkpoint.matrix(_EXPERT_INDEX.sub(str(expert), name), rows, inputs) for name in names]
    return [checkpoint.matrix(name, rows, inputs, (expert, shape[0]) if len(shape) == 3 else None) for name in names]
