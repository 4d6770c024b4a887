"""AWQ, as AutoAWQ and GPTQModel describe it."""

from engine.models.checkpoints.quantization.encoding import UnsupportedError, integers
from engine.models.checkpoints.quantization.scheme import Options, Scheme, everything, is_embeddings, is_head


def scheme(options: Options) -> Scheme:
    packing = str(options.get("version") or options.get("checkpoint_format") or options.get("format") or "gemm")
    if packing.lower() != "gemm":
        raise UnsupportedError(f"AWQ in the {packing} packing")
    if options.get("backend") == "llm-awq":
        raise UnsupportedError("AWQ in llm-awq's packing")
    if not options.get("zero_point", True):
        raise UnsupportedError("AWQ without zero points")
    bits, group = options.get("bits", options.get("w_bit", 4)), options.get("group_size", options.get("q_group_size"))
    encoding = integers("awq", "AWQ", bits, (4,), group or 128, symmetric=False, scale="float16")
    parts = [str(part) for part in options.get("modules_to_not_convert") or ()]
    return Scheme([(everything, encoding)], [is_embeddings, is_head, lambda module: any(p in module for p in parts)])
