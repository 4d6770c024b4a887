"""FP8, as transformers, vLLM and DeepSeek describe it."""

from engine.models.checkpoints.schemes.encoding import MXFP4, Encoding, UnsupportedError, fp8
from engine.models.checkpoints.schemes.scheme import (
    Match,
    Options,
    Scheme,
    everything,
    is_embeddings,
    is_head,
    unconverted,
)


def scheme(options: Options) -> Scheme:
    if (kind := options.get("fmt") or "e4m3") not in ("e4m3", "e4m3fn"):
        raise UnsupportedError(f"FP8 of the type {kind}")
    rules: list[tuple[Match, Encoding]] = [(everything, fp8(options.get("weight_block_size")))]
    if options.get("expert_dtype") == "fp4":
        rules.insert(0, (lambda module: ".experts." in module, MXFP4))
    skipped = options.get("modules_to_not_convert") or options.get("ignored_layers")
    return Scheme(rules, [is_embeddings, is_head, unconverted(skipped)])
