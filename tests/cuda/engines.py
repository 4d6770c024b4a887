from tests.engine.harness import make_engine

SMALL_STEPS = {"max_num_batched_tokens": 24, "max_num_seqs": 4, "speculative": "off"}
TINY = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}


def cuda_engine(folder, **settings):
    return make_engine(folder, **{"device": "cuda"} | SMALL_STEPS | settings)
