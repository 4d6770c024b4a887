"""FP8, as transformers, vLLM and DeepSeek describe it."""

from engine.models.checkpoints.quantization.encoding import UnsupportedError, fp8
from engine.models.checkpoints.quantization.scheme import (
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
    rules = [(everything, fp8(options.get("weight_block_size")))]
    skipped = options.get("modules_to_not_convert") or options.get("ignored_layers")
    return Scheme(rules, [is_embeddings, is_head, unconverted(skipped)])
