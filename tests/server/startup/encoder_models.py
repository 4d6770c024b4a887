"""A tiny random embedding model, saved as sentence-transformers saves one."""

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer
from transformers import AutoConfig, AutoModel, BertTokenizer

from engine.models.encoder_spec import POOLINGS

WORDS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", "find", "keep", ":", "the", "cat", "sat", "down", "Cat"]
SIZES = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}


def save_model(folder, model_type="bert", include_prompt=True, **config):
    torch.manual_seed(0)
    config |= SIZES | {"vocab_size": len(WORDS), "max_position_embeddings": 40, "pad_token_id": 1}
    AutoModel.from_config(AutoConfig.for_model(model_type, initializer_range=0.3, **config)).save_pretrained(folder)
    names = ["input_ids", "attention_mask"]
    BertTokenizer({w: i for i, w in enumerate(WORDS)}, do_lower_case=False, model_input_names=names).save_pretrained(
        folder
    )
    modules = [
        Transformer(str(folder), max_seq_length=20),
        Pooling(24, POOLINGS[::-1], include_prompt),
        Dense(6 * 24, 16),
        Normalize(),
        Dense(16, 10, bias=False, activation_function=torch.nn.Identity()),
    ]
    prompts = {"query": "find : ", "document": "keep the : "}
    model = SentenceTransformer(modules=modules, prompts=prompts, default_prompt_name="document", device="cpu")
    model.save(str(folder), create_model_card=False)
