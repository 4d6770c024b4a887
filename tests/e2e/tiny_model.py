"""A random model of one layer with a real tokenizer, written without importing torch."""

import json
import shutil

import numpy as np
from safetensors.numpy import save_file

from server.startup.hub import fetch_model
from tests.e2e.live import MODEL

TOKENIZER_SIZE, CONTEXT = 49152, 200_000


def write_tiny_model(folder, layers=1):
    """Has no chat template, three EOS ids, and an output layer wider than its tokenizer."""
    width, vocab = 64, TOKENIZER_SIZE + 128
    shutil.copy(fetch_model(MODEL, weights=True) / "tokenizer.json", folder)
    config = {"model_type": "llama", "dtype": "float32", "vocab_size": vocab, "max_position_embeddings": CONTEXT}
    config |= {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": layers, "num_attention_heads": 1}
    files = {
        "config": config | {"tie_word_embeddings": True, "eos_token_id": 300},
        "generation_config": {"eos_token_id": [400], "temperature": 0.5, "top_k": 1},
        "tokenizer_config": {"tokenizer_class": "GPT2Tokenizer", "eos_token": "<|im_end|>"},
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    linears = [f"self_attn.{kind}_proj" for kind in "qkvo"] + [f"mlp.{kind}_proj" for kind in ("gate", "up", "down")]
    norms = ["input_layernorm", "post_attention_layernorm"]
    shapes = {f"layers.{i}.{name}": (width, width) for i in range(layers) for name in linears}
    shapes |= {"embed_tokens": (vocab, width), "norm": (width,)}
    shapes |= {f"layers.{i}.{name}": (width,) for i in range(layers) for name in norms}
    rng = np.random.default_rng(0)
    weights = {f"model.{name}.weight": rng.normal(0, 0.2, shape).astype(np.float32) for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")
    return folder
