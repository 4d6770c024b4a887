"""Published models' shapes in Q4_K_M with random weights, written without ever being held as floats."""

import gguf
import numpy as np

from tests.cuda.budget.models import write_model

_BLOCKS = 10_007  # different ones in a matrix. It is a prime, so that rows repeat only after as many.


def write_random_model(folder, model, layers):
    """Writes the model with so many layers, with weights that keep its rows at an ordinary size. Returns its path."""
    path = write_model(folder, model, layers)
    random = np.random.default_rng(0)
    for tensor in gguf.GGUFReader(path, "r+").tensors:
        deviation = int(tensor.shape[0]) ** -0.5  # the file lists the inputs first
        if tensor.tensor_type != gguf.GGMLQuantizationType.F32:
            blocks = _random_blocks(random, tensor.tensor_type, deviation)
            tensor.data[:] = np.resize(blocks, tensor.data.shape)
        elif tensor.data.ndim > 1:
            tensor.data[:] = random.normal(0, deviation, tensor.data.shape)
        else:
            sign = -1 if tensor.name.endswith("ssm_a") else 1  # rates of decay
            tensor.data[:] = sign * random.uniform(0.5, 1.5, tensor.data.shape)
    return path


def _random_blocks(random, kind, deviation):
    """Returns blocks of random bytes, but for scales that give their values a mean of 0 and about this deviation."""
    blocks = random.integers(0, 256, (_BLOCKS, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    if kind == gguf.GGMLQuantizationType.Q4_K:
        blocks[:, :4] = np.float16([deviation / 260, 7.5 * deviation / 260]).view(np.uint8)
    elif kind == gguf.GGMLQuantizationType.Q8_0:
        blocks[:, :2] = np.float16([deviation / 74]).view(np.uint8)
    else:
        assert kind == gguf.GGMLQuantizationType.Q6_K
        blocks[:, -2:] = np.float16([deviation / 1370]).view(np.uint8)
    return blocks
