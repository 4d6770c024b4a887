"""NVFP4 and FP8, as NVIDIA's Model Optimizer describes them in config.json or in hf_quant_config.json."""

from collections import defaultdict
from fnmatch import translate
from itertools import accumulate

from engine.models.checkpoints.quantization.encoding import NVFP4, Encoding, UnsupportedError, fp8
from engine.models.checkpoints.quantization.scheme import Match, Options, Scheme, any_of, everything, is_embeddings

_ALGORITHMS = {
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
    "FP8": fp8(),
    "FP8_PER_CHANNEL_PER_TOKEN": fp8(),
    "FP8_PB_WO": fp8((128, 128)),
}


def scheme(options: Options) -> Scheme:
    options = options | options.get("quantization", {})
    if options.get("quant_algo") == "MIXED_PRECISION":
        modules = defaultdict[Encoding, set[str]](set)
        for module, own in options["quantized_layers"].items():
            modules[_encoding(own)].add(module)
        return Scheme([(_within(names.__contains__), encoding) for encoding, names in modules.items()])
    if options.get("quant_algo") is None:  # only its cache was quantized
        return Scheme([])
    excluded = options.get("exclude_modules", options.get("ignore"))
    patterns = map(translate, ["lm_head"] if excluded is None else excluded)
    return Scheme([(everything, _encoding(options))], [is_embeddings, _within(any_of(patterns))])


def _encoding(options: Options) -> Encoding:
    if (algorithm := options.get("quant_algo")) not in _ALGORITHMS:
        raise UnsupportedError(f"ModelOpt's {algorithm}")
    if options.get("pre_quant_scale"):
        raise UnsupportedError(f"ModelOpt's {algorithm} with scaled inputs (pre_quant_scale)")
    encoding = _ALGORITHMS[algorithm]
    if encoding.group and (group := options.get("group_size") or encoding.group) != encoding.group:
        raise UnsupportedError(f"ModelOpt's {algorithm} in groups of {group!r}")
    return encoding


def _within(match: Match) -> Match:
    """The module or any of its parents."""
    return lambda module: any(map(match, accumulate(module.split("."), "{}.{}".format)))
