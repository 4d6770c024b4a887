"""The tokenizer's part of a GGUF's metadata, as llama.cpp's converter writes it."""

import json


def keyed(**values):
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


def converted(tokenizer, pre, rows):
    """Of a byte-level tokenizer, padded to the rows of the embeddings."""
    tokens = [tokenizer.backend.id_to_token(token) or f"[PAD{token}]" for token in range(rows)]
    types = dict.fromkeys(tokenizer.added, 4) | dict.fromkeys(tokenizer.special_ids, 3)
    return {"tokenizer.chat_template": tokenizer.pretrained.chat_template} | keyed(
        model="gpt2",
        pre=pre,
        tokens=tokens,
        token_type=[types.get(token, 1 if token < tokenizer.size else 5) for token in range(rows)],
        merges=[" ".join(pair) for pair in json.loads(tokenizer.backend.to_str())["model"]["merges"]] or ["no merge"],
        bos_token_id=tokenizer.pretrained.bos_token_id,
        eos_token_id=tokenizer.eos_id,
    )


def sentencepiece(control=(), user_defined=(), normal=(), **more):
    """With the scores of Llama 2's kind: the runs of spaces share the lowest."""
    scores = {"▁▁": -1e9, "▁▁▁": -1e9, "▁▁▁▁": -1e9, "ab": -5.0, "bc": -2.0, "▁h": -3.0, "▁hi": -4.0, "s>": -6.0}
    kinds = {"<unk>": 2, "<s>": 3, "</s>": 3} | {f"<0x{byte:02X}>": 6 for byte in range(256)}
    kinds |= dict.fromkeys([*scores, "▁", *map(chr, range(33, 127)), *normal], 1)
    kinds |= dict.fromkeys(control, 3) | dict.fromkeys(user_defined, 4)
    lists = {"tokens": list(kinds), "token_type": list(kinds.values()), "scores": [scores.get(t, 0.0) for t in kinds]}
    return keyed(**{"model": "llama"} | lists | more)
