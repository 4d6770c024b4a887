"""DeepSeek V4's FP8. Its config leaves unsaid which matrices stay floats, and may not say that experts are in FP4."""

import re
from pathlib import Path

from safetensors import SafetensorError, safe_open

from engine.models.checkpoints.quantization import fp8, modelopt
from engine.models.checkpoints.quantization.encoding import MXFP4, Encoding, UnsupportedError
from engine.models.checkpoints.quantization.scheme import Match, Options, Scheme
from engine.models.checkpoints.shards import tensor_locations

_EXPERT = re.compile(r"\.experts\.")
_FLOATS = re.compile(r"\.compressor\.(wkv|wgate)$|\.weights_proj$")


def scheme(options: Options, folder: Path) -> Scheme:
    experts, plain = options.get("expert_dtype") or _stored_experts(folder), fp8.scheme(options)
    if experts not in ("fp4", "fp8"):
        raise UnsupportedError(f"experts of the type {experts}, and only fp4 and fp8 can be read")
    rules: list[tuple[Match, Encoding | None]] = []
    if options.get("quant_algo"):  # NVIDIA's copies have the experts of the layers that they list in NVFP4
        rules += [(_without_prefix(match), encoding) for match, encoding in modelopt.scheme(options).rules]
    if experts == "fp4":  # these checkpoints store every scale as an exponent, which is held as a bfloat16
        rules.append((_EXPERT.search, MXFP4))
        rules += [(match, encoding and encoding._replace(scale="bfloat16")) for match, encoding in plain.rules]
    else:
        rules += plain.rules
    return Scheme(rules, [*plain.skips, _FLOATS.search])


def _without_prefix(match: Match) -> Match:
    return lambda module: match(module) or match(module.removeprefix("model."))


def _stored_experts(folder: Path) -> str:
    """Some copies' configs have no `expert_dtype`. Without weights to look at, this is transformers' default."""
    locations = tensor_locations(folder) or {}
    name = next(filter(_is_codes, locations), None)
    if name is None:
        return "fp8"
    try:
        with safe_open(folder / locations[name], "numpy") as file:
            dtype = file.get_slice(name).get_dtype()
    except (OSError, SafetensorError):  # loading them says what is wrong
        return "fp8"
    return "fp4" if dtype in ("I8", "U8") else "fp8"


def _is_codes(name: str) -> bool:
    return name.endswith(".weight") and bool(_EXPERT.search(name))
