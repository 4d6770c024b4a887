"""Writes a GGUF file with Qwen3-30B-A3B's layers in Q4_K_M, a small vocabulary and random weights, in a few seconds.

python -m benchmarks.random_experts FILE [--layers N]

A token's embedding outweighs what the layers add to it, so tokens spread evenly over the experts. No expert is
popular, which is the worst case for any cache of them.
"""

import argparse
import json
import math
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray

_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_HIDDEN = 2048
_INNER = 768
_EXPERTS = 128
_HEADS = 32
_KV_HEADS = 4
_HEAD_SIZE = 128
_BLOCK = 256  # values in a block of either format
_PERIOD = 65_537  # of the blocks. It is a prime, so that no two rows of a matrix are alike.
_SIZE = 0.02  # of a weight
_EMBEDDING_SIZE = 16.0

Q4 = gguf.GGMLQuantizationType.Q4_K
Q6 = gguf.GGMLQuantizationType.Q6_K
F32 = gguf.GGMLQuantizationType.F32
Tensor = tuple[tuple[int, ...], gguf.GGMLQuantizationType]


def _tensors(layers: int, vocabulary: int) -> dict[str, Tensor]:
    """The shape and the format of each tensor, by its name."""
    tensors: dict[str, Tensor] = {
        "token_embd": ((vocabulary, _HIDDEN), Q4),
        "output_norm": ((_HIDDEN,), F32),
        "output": ((vocabulary, _HIDDEN), Q6),
    }
    for layer in range(layers):
        finer = Q6 if layer % 2 else Q4  # Q4_K_M has more bits for these in half of the layers
        own: dict[str, Tensor] = {
            "attn_norm": ((_HIDDEN,), F32),
            "attn_q": ((_HEADS * _HEAD_SIZE, _HIDDEN), Q4),
            "attn_k": ((_KV_HEADS * _HEAD_SIZE, _HIDDEN), Q4),
            "attn_v": ((_KV_HEADS * _HEAD_SIZE, _HIDDEN), finer),
            "attn_q_norm": ((_HEAD_SIZE,), F32),
            "attn_k_norm": ((_HEAD_SIZE,), F32),
            "attn_output": ((_HIDDEN, _HEADS * _HEAD_SIZE), Q4),
            "ffn_norm": ((_HIDDEN,), F32),
            "ffn_gate_inp": ((_EXPERTS, _HIDDEN), F32),
            "ffn_gate_exps": ((_EXPERTS, _INNER, _HIDDEN), Q4),
            "ffn_up_exps": ((_EXPERTS, _INNER, _HIDDEN), Q4),
            "ffn_down_exps": ((_EXPERTS, _HIDDEN, _INNER), finer),
        }
        tensors |= {f"blk.{layer}.{name}": tensor for name, tensor in own.items()}
    return {f"{name}.weight": tensor for name, tensor in tensors.items()}


def _blocks(random: np.random.Generator, form: gguf.GGMLQuantizationType, size: float) -> NDArray[np.uint8]:
    """A series of random blocks, whose values have a mean of 0 and about this size."""
    blocks = random.integers(0, 256, (_PERIOD, gguf.GGML_QUANT_SIZES[form][1]), np.uint8)
    if form == Q4:
        scale = size / (63 * 4.6)  # the fine factor, and the spread of a code
        blocks[:, :4] = np.array([scale, 7.5 * scale], np.float16).view(np.uint8)
        blocks[:, 4:16] = 255
    else:
        blocks[:, -2:] = np.array([size / (74 * 18.5)], np.float16).view(np.uint8)
    return blocks


def _describe(writer: gguf.GGUFWriter, layers: int) -> int:
    """Adds the model's sizes and its tokenizer, and returns the size of the vocabulary."""
    writer.add_block_count(layers)
    writer.add_context_length(32768)
    writer.add_embedding_length(_HIDDEN)
    writer.add_feed_forward_length(8 * _INNER)
    writer.add_head_count(_HEADS)
    writer.add_head_count_kv(_KV_HEADS)
    writer.add_key_length(_HEAD_SIZE)
    writer.add_value_length(_HEAD_SIZE)
    writer.add_rope_freq_base(1e6)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_expert_count(_EXPERTS)
    writer.add_expert_used_count(8)
    writer.add_expert_feed_forward_length(_INNER)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)

    tokenizer = json.loads(Path(hf_hub_download(_TOKENIZER, "tokenizer.json")).read_text())
    numbers = tokenizer["model"]["vocab"]
    tokens = sorted(numbers, key=numbers.get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if each in special else gguf.TokenType.NORMAL for each in tokens])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    return len(tokens)


def write(path: Path, layers: int) -> None:
    writer = gguf.GGUFWriter(path, "qwen3moe")
    tensors = _tensors(layers, _describe(writer, layers))
    for name, (shape, form) in tensors.items():
        block, block_bytes = gguf.GGML_QUANT_SIZES[form]
        writer.add_tensor_info(name, shape, np.dtype(np.float32), math.prod(shape) // block * block_bytes, form)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()

    random = np.random.default_rng(0)
    series = {form: _blocks(random, form, _SIZE) for form in (Q4, Q6)}
    for name, (shape, form) in tensors.items():
        if len(shape) == 1:
            writer.write_tensor_data(np.ones(shape, np.float32))
        elif form == F32:
            writer.write_tensor_data(random.normal(0, _SIZE, shape).astype(np.float32))
        else:
            blocks = _blocks(random, form, _EMBEDDING_SIZE) if name.startswith("token_embd") else series[form]
            shifted = np.roll(blocks, random.integers(_PERIOD), axis=0)
            writer.write_tensor_data(np.resize(shifted, (math.prod(shape) // _BLOCK, blocks.shape[1])))
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument("--layers", type=int, default=16, help="Each takes 376 MB. Default: %(default)s")
    args = parser.parse_args()
    write(args.file, args.layers)


if __name__ == "__main__":
    main()
