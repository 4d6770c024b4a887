"""Small seeded models as GGUF files, laid out as llama.cpp's converter does it, and the oracle for any such file.

`gguf_model(folder / "model.gguf")` is all that most tests need. To damage a file, change the two dictionaries that
`convert` returns, and pass them to `write_gguf`.
"""

import copy
import math
from pathlib import Path

import gguf
import numpy as np
import torch
from tokenizers.pre_tokenizers import ByteLevel

from tests.engine.families import FULL, GEMMA3_ROPES, LFM2, LLAMA3, SLIDING, WINDOW, YARN, long_rope, rope
from tests.engine.harness import generate, make_engine, random_model, worst_error

ROWS = 288  # of the embeddings, which is more than the tokenizer has
SIZES = {"vocab_size": ROWS, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "head_dim": 64}
ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3"}
FAMILIES = {
    "llama": ("llama", LLAMA3 | {"attention_bias": True, "mlp_bias": True}),
    "smollm2": ("llama", rope("default") | {"tie_word_embeddings": True}),
    "mistral": ("mistral", rope("linear", factor=2.0) | {"sliding_window": None, "head_dim": 24}),
    "qwen2": ("qwen2", rope("default") | {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", YARN | {"head_dim": 128}),
    "gemma3": (
        "gemma3_text",
        {"num_hidden_layers": 7, "intermediate_size": 256, "sliding_window": WINDOW, "query_pre_attn_scalar": 64}
        | {"rope_parameters": GEMMA3_ROPES},
    ),
    "phi3": ("phi3", long_rope(24, partial_rotary_factor=0.75) | {"sliding_window": WINDOW}),
    "lfm2": ("lfm2", LFM2 | rope("default") | {"intermediate_size": 768, "block_multiple_of": 256}),
}
_TOKENS = ["<|pad|>", "<|im_start|>", "<|im_end|>", *sorted(ByteLevel.alphabet()), "Ġt", "he", "Ġthe"]
TOKENIZER = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.tokens": _TOKENS,
    "tokenizer.ggml.token_type": [3] * 3 + [1] * (len(_TOKENS) - 3),
    "tokenizer.ggml.merges": ["Ġ t", "h e", "Ġt he"],
    "tokenizer.ggml.bos_token_id": 1,
    "tokenizer.ggml.eos_token_id": 2,
    "tokenizer.chat_template": (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
}


def source_model(folder, name, **more):
    """Saved as safetensors. Its rows have 256 or 512 weights, as K-quants need."""
    model_type, config = FAMILIES[name]
    return random_model(folder, model_type, **copy.deepcopy(SIZES | config | more))


def gguf_model(path, name="llama", kind="Q8_0", metadata=None, shard_tensors=0, **more):
    """Writes a model with the tokenizer above and this `metadata` besides. Returns its first file and its oracle."""
    model = source_model(path.with_suffix(".source"), name, **more)
    own, tensors = convert(model)
    files = write_gguf(path, own | (metadata or {}), tensors, kind, shard_tensors)
    return files[0], oracle_of(files, model)


def write_gguf(path, metadata, tensors, kind="F32", shard_tensors=0):
    """Returns the files. A value of None is left out.

    `kind` is the type of the matrices, or a function from one's name to it. It must be one that `gguf.quantize` writes.
    """
    writer = gguf.GGUFWriter(path, "", split_max_tensors=shard_tensors)
    writer.kv_data[0].clear()
    for key, value in metadata.items():
        if value is not None:
            unsigned = type(value) is int and value >= 0
            wide = "UINT64" if unsigned and value >> 32 else "UINT32"
            writer.add_key_value(
                key, value, gguf.GGUFValueType[wide] if unsigned else gguf.GGUFValueType.get_type(value)
            )
    for name, values in tensors.items():
        if values.dtype == np.float32 and values.ndim == 2 and values.shape[1] % 32 == 0:
            stored = gguf.GGMLQuantizationType[kind(name) if callable(kind) else kind]
            writer.add_tensor(name, gguf.quantize(values, stored), raw_dtype=stored)
        else:
            writer.add_tensor(name, values)
    files = writer.format_shard_names(Path(path))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return files


def convert(model):
    """The metadata and the tensors of a transformers model."""
    config, tensors = model.config, {}
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    for name, parameter, order, added in _parameters(model):
        tensors[name] = (parameter.detach()[order] + added).squeeze().numpy()
    ropes = config.rope_parameters
    scaling, kv_heads = ropes.get(FULL, ropes), config.num_key_value_heads
    dims = int(config.head_dim * scaling.get("partial_rotary_factor", 1))
    values = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": tensors["blk.0.ffn_down.weight"].shape[1],
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": getattr(config, "rms_norm_eps", None) or config.norm_eps,
        "attention.sliding_window": getattr(config, "sliding_window", None),
        "rope.dimension_count": dims,
        "rope.freq_base": scaling["rope_theta"],
        "rope.freq_base_swa": ropes.get(SLIDING, {}).get("rope_theta"),
        "rope.scaling.original_context_length": scaling.get("original_max_position_embeddings"),
    }
    if architecture == "lfm2":
        values["attention.head_count_kv"] = [kv_heads * (kind != "conv") for kind in config.layer_types]
        values["shortconv.l_cache"] = config.conv_L_cache
    if scaling["rope_type"] in ("linear", "yarn"):
        values |= {"rope.scaling.type": scaling["rope_type"], "rope.scaling.factor": scaling["factor"]}
        values |= {f"rope.scaling.yarn_{key}": scaling.get(key) for key in ("beta_fast", "beta_slow", "truncate")}
    elif scaling["rope_type"] == "llama3":
        plain = scaling["rope_theta"] ** -(torch.arange(0, dims, 2) / dims)
        tensors["rope_freqs.weight"] = (plain / model.model.rotary_emb.inv_freq).numpy()
    elif scaling["rope_type"] == "longrope":
        growth = math.log(config.max_position_embeddings, scaling["original_max_position_embeddings"])
        values["rope.scaling.attn_factor"] = math.sqrt(growth)
        tensors |= {f"rope_factors_{each}.weight": np.float32(scaling[f"{each}_factor"]) for each in ("short", "long")}
    metadata = {"general.architecture": architecture} | {f"{architecture}.{key}": each for key, each in values.items()}
    return metadata | TOKENIZER, tensors


def oracle_of(files, model):
    """A copy of the transformers model that has the files' values, as the gguf library dequantizes them."""
    oracle = copy.deepcopy(model)
    stored = {tensor.name: tensor for file in files for tensor in gguf.GGUFReader(file).tensors}
    for name, parameter, order, added in _parameters(oracle):
        values = torch.tensor(gguf.dequantize(stored[name].data, stored[name].tensor_type))
        parameter.data[order] = values.view(parameter.shape) - added
    return oracle


def error_of(path, oracle, length=100, **settings):
    """The worst logprob's distance from the oracle's, over a prompt of this length and a short reply."""
    exact = {"kernels": "reference", "dtype": "float32", "max_model_len": 256, "speculative": "off", "threads": 1}
    prompt = [(7 * index**2 + 3) % 211 for index in range(length)]
    [reply] = generate(
        make_engine(path, **exact | settings), [(prompt, {"max_tokens": 4, "logprobs": 5, "prompt_logprobs": 5})]
    )
    assert len(reply.tokens) == 4 and len(reply.prompt_logprobs) >= length - 1
    return worst_error(oracle, prompt, reply)


def _parameters(model):
    """Each with its name in GGUF, the order in which its rows are stored, and what is added to its values."""
    config = model.config
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        order = torch.arange(len(parameter))
        if architecture == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):
            order = order.view(-1, 2, config.head_dim // 2).transpose(1, 2).flatten()
        added = float(architecture == "gemma3" and name.endswith("norm.weight"))
        yield names.get_name(name, try_suffixes=(".weight", ".bias")), parameter, order, added
