"""MXFP4 as transformers describes it, which quantizes experts alone."""

from engine.models.checkpoints.quantization.encoding import MXFP4
from engine.models.checkpoints.quantization.scheme import Options, Scheme, everything, unconverted


def scheme(options: Options) -> Scheme:
    skipped = unconverted(options.get("modules_to_not_convert"))
    return Scheme([(everything, MXFP4)], [lambda module: ".experts." not in module, skipped])
