"""GPTQ, as AutoGPTQ, GPTQModel and optimum describe it."""

from engine.models.checkpoints.quantization.encoding import Encoding, UnsupportedError, integers
from engine.models.checkpoints.quantization.scheme import (
    Match,
    Options,
    Scheme,
    any_of,
    everything,
    is_embeddings,
    is_head,
)


def scheme(options: Options) -> Scheme:
    rules: list[tuple[Match, Encoding | None]] = []
    for pattern, own in (options.get("dynamic") or {}).items():
        encoding = None if pattern.startswith("-:") else _encoding(options | own)
        rules.append((any_of([pattern.removeprefix("-:").removeprefix("+:")]), encoding))
    skips: list[Match] = [is_embeddings] if options.get("lm_head") else [is_embeddings, is_head]
    if steps := options.get("modules_in_block_to_quantize"):
        endings = tuple(name for step in steps for name in ([step] if isinstance(step, str) else step))
        skips.append(lambda module: not (module.endswith(endings) or is_head(module)))
    return Scheme([*rules, (everything, _encoding(options))], skips)


def _encoding(options: Options) -> Encoding:
    packing = str(options.get("checkpoint_format") or options.get("format") or "gptq").lower()
    if options.get("is_marlin_format"):
        packing = "marlin"
    if packing not in ("gptq", "gptq_v2"):
        raise UnsupportedError(f"GPTQ in the {packing} packing")
    if (word := options.get("pack_dtype") or "int32") != "int32":
        raise UnsupportedError(f"GPTQ packed in {word}")
    if options.get("adapter"):
        raise UnsupportedError("GPTQ and an adapter that corrects it")
    bits, symmetric, first = options.get("bits"), bool(options.get("sym", True)), packing == "gptq"
    if bits == 3 and first and not symmetric:
        raise UnsupportedError("asymmetric GPTQ at 3 bits, whose zero points its tools store in different ways")
    group = options.get("group_size")
    return integers(
        "gptq", "GPTQ", bits, (2, 3, 4, 8), group, symmetric=symmetric, scale="float16", zeros_less_one=first
    )
