"""Perplexity at each precision, and its ratio to that in bfloat16, or to that of a quantized file's values as floats.

python -m benchmarks.perplexity [MODEL] [--text FILE] [--tokens N] [any flag of octavo serve]

The default text, prose.txt, is English that a language model wrote for this test, so no model was trained on it.
"""

import math
import statistics
from pathlib import Path
from unittest.mock import patch

import torch

from benchmarks.engine_driver import open_engine, serve_parser
from config.loading import load_settings
from config.settings import Settings
from engine.core import Engine
from engine.kernels.cpu.backend import CpuBackend
from engine.kernels.cuda.matrices.quantizing import quantized
from engine.kernels.interface import Activation, Linear
from engine.kernels.weight import Weight
from engine.messages import Submit
from engine.sampling import Sampling
from server.startup.model_set import ModelSet

PRECISIONS: dict[str, dict[str, str]] = {
    "dtype auto": {},
    "int8 weights": {"quantization": "int8"},
    "int4 weights": {"quantization": "int4"},
    "int8 cache": {"kv_cache_dtype": "int8"},
}


def perplexity(engine: Engine, tokens: list[int]) -> float:
    engine.scheduler.submit(Submit(0, tokens, Sampling(max_tokens=0, prompt_logprobs=0)))
    while not (outputs := engine.step().outputs):
        assert engine.busy, "the request failed"
    return math.exp(-statistics.fmean(logprob.value for logprob in outputs[0].prompt_logprobs or []))


def with_gpu_values(settings: Settings, quantization: str) -> Engine:
    """Loads the model on the CPU in float32, with the values that a GPU would quantize its matrices to."""
    linear = CpuBackend.linear

    def widening(
        backend: CpuBackend,
        weight: Weight | list[Weight],
        bias: torch.Tensor | None = None,
        gate: Activation | None = None,
        bits: int | None = None,
        for_attention: bool = False,
    ) -> Linear:
        if bits and isinstance(weight, torch.Tensor):
            weight = quantized(weight, bits, weight.device).widened(torch.float32)
        return linear(backend, weight, bias, gate, None, for_attention)

    with patch.object(CpuBackend, "linear", widening):
        return open_engine(settings, quantization=quantization, dtype="float32")


def main() -> None:
    parser = serve_parser(__doc__)
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("prose.txt"), metavar="FILE")
    parser.add_argument("--tokens", type=int, default=7168, metavar="N", help="The most to read. Default: 7168.")
    args = parser.parse_args()
    settings = load_settings(args)
    text = args.text.read_text(encoding="utf-8-sig")
    models = ModelSet(settings, serving=True)
    tokens = models.tokenizer.encode(text, add_special_tokens=True)[: args.tokens]
    arrives_quantized = bool(models.target.spec.stored)
    exact = {"kernels": "reference", "dtype": "float32"} if arrives_quantized else {"dtype": "bfloat16"}
    plain = perplexity(open_engine(settings, **exact), tokens)
    print(f"{exact['dtype']:14} {plain:.3f} on {len(tokens)} tokens", flush=True)
    for name, changes in PRECISIONS.items():
        if arrives_quantized and "quantization" in changes:
            continue
        value = perplexity(open_engine(settings, **changes), tokens)
        print(f"{name:14} {value:.3f}, {value / plain:.4f} times", flush=True)
    if not arrives_quantized:
        for quantization in ("int8", "int4"):
            value = perplexity(with_gpu_values(settings, quantization), tokens)
            print(f"{'GPU ' + quantization:14} {value:.3f}, {value / plain:.4f} times", flush=True)


if __name__ == "__main__":
    with torch.inference_mode():
        main()
