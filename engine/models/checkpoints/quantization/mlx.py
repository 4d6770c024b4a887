"""MLX, which quantizes the embeddings too, and lists the modules that differ from the rest."""

import re
from collections import defaultdict

from engine.models.checkpoints.quantization.encoding import MXFP4, Encoding, UnsupportedError, integers
from engine.models.checkpoints.quantization.scheme import Match, Options, Scheme, everything

_EXPERT = re.compile(r"\.experts\.\d+\.(\w+)$")
_PROJECTIONS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


def scheme(options: Options) -> Scheme:
    modules = defaultdict[Encoding | None, set[str]](set)
    for module, own in options.items():
        if isinstance(own, dict) or own is False:
            modules[_encoding(own) if own else None].add(module)
    rules = [(_among(names), encoding) for encoding, names in modules.items()]
    listed = frozenset().union(*modules.values())
    return Scheme([*rules, (everything, _encoding(options))], whole_groups=True, channels_last=True, listed=listed)


def _encoding(options: Options) -> Encoding:
    mode, bits, group = options.get("mode") or "affine", options.get("bits") or 4, options.get("group_size")
    if mode == "mxfp4":
        return MXFP4
    if mode != "affine":
        raise UnsupportedError(f"MLX in the {mode} mode")
    return integers("mlx", "MLX", bits, (2, 3, 4, 5, 6, 8), group or 64, symmetric=False)


def _among(names: set[str]) -> Match:
    """MLX stacks a layer's experts under one name."""
    return lambda module: _EXPERT.sub(lambda own: f".switch_mlp.{_PROJECTIONS.get(own[1], own[1])}", module) in names
