"""compressed-tensors, which llm-compressor writes."""

from collections.abc import Iterable

from engine.models.checkpoints.quantization.encoding import (
    MXFP4,
    NVFP4,
    Encoding,
    Layout,
    UnsupportedError,
    checked_block,
    fp8,
    integers,
)
from engine.models.checkpoints.quantization.scheme import Match, Options, Scheme, any_of, is_embeddings

_TOOL = "compressed-tensors"
_FLOATS = ("dense", "fakequant")
_INTEGERS: dict[str, Layout] = {
    "pack-quantized": "packed_integers",
    "int-quantized": "integers",
    "naive-quantized": "integers",
}
_FP8 = ("float-quantized", "naive-quantized", "mxfp8-quantized")
_FP4 = {"nvfp4-pack-quantized": NVFP4, "mxfp4-pack-quantized": MXFP4}
_CLASSES: dict[str, Match] = {"Embedding": is_embeddings, "Linear": lambda module: not is_embeddings(module)}


def scheme(options: Options) -> Scheme:
    if (sparse := (options.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise UnsupportedError(f"{_TOOL} in the {sparse} format")
    if options.get("moe_sparsity_config"):
        raise UnsupportedError(f"{_TOOL} with sparse experts")
    if options.get("transform_config"):
        raise UnsupportedError(f"{_TOOL} with transforms, such as rotations")
    targets: dict[str, Encoding | None] = {}
    for name, group in (options.get("config_groups") or {}).items():
        if not isinstance(group, dict):
            raise UnsupportedError(f"{_TOOL} by the preset {name}, which the config does not spell out")
        packing = group.get("format") or options.get("format") or "dense"
        quantized = group.get("weights") and packing not in _FLOATS
        targets |= dict.fromkeys(group["targets"], _encoding(group["weights"], packing) if quantized else None)
    # As in the library, a name comes before a pattern, and a pattern before a class.
    named = [target for target in targets if target not in _CLASSES and not target.startswith("re:")]
    rules = [(_matching(t for t in named if targets[t] == own), own) for own in {targets[t] for t in named}]
    others = sorted(targets.keys() - named, key=lambda target: (target in _CLASSES, target))
    rules += [(_matching([target]), targets[target]) for target in others]
    return Scheme(rules, [_matching(options.get("ignore") or ())])


def _matching(targets: Iterable[str]) -> Match:
    names = set(targets)
    matches = [any_of(name.removeprefix("re:") for name in names if name.startswith("re:"))]
    matches += [_CLASSES[name] for name in names & _CLASSES.keys()]
    return lambda module: module in names or any(match(module) for match in matches)


def _encoding(weights: Options, packing: str) -> Encoding:
    kind, bits, group = weights.get("type", "int"), weights.get("num_bits", 8), weights.get("group_size")
    strategy, symmetric = weights.get("strategy") or "group", bool(weights.get("symmetric", True))
    if strategy not in ("tensor", "channel", "group", "tensor_group", "block"):
        raise UnsupportedError(f"{_TOOL} with a scale for each {strategy}")
    rows, group = checked_block(_TOOL, weights.get("block_structure")) if strategy == "block" else (1, group)
    if strategy in ("tensor", "channel"):
        group = None
    if kind == "int" and packing in _INTEGERS and strategy != "tensor_group":
        widths = 2, 3, 4, 5, 6, 8
        return integers(_INTEGERS[packing], _TOOL, bits, widths, group, group_rows=rows, symmetric=symmetric)
    if kind == "float" and symmetric:
        if bits == 8 and packing in _FP8 and strategy != "tensor_group":
            return fp8((rows, group), "bfloat16" if packing == "mxfp8-quantized" else None)
        if bits == 4 and packing in _FP4:
            if (rows, group) != (1, _FP4[packing].group):
                raise UnsupportedError(f"{_FP4[packing].name} in groups of {group!r}")
            return _FP4[packing]
    raise UnsupportedError(f"{_TOOL} in the {packing} format, as {'asymmetric ' * (not symmetric)}{bits}-bit {kind}s")
