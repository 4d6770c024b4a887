"""A real model's description, for the tests that plan memory."""

from engine.models.layers.attention import Attention
from engine.models.layers.dense import DenseMlp
from engine.models.spec import Layer, ModelSpec

MIB, GIB = 2**20, 2**30
SMOLLM2_135M = ModelSpec(
    family="llama",
    dtype="bfloat16",
    context=8192,
    vocab_size=49152,
    hidden_size=576,
    layers=(Layer(Attention(9, 3, 64), DenseMlp(1536)),) * 30,
    tied_head=True,
)
