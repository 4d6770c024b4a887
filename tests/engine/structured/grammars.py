"""A small vocabulary, and requests that are held to grammars over it."""

import tokenizers
from llguidance import LLMatcher

from engine.messages import Vocabulary
from tests.engine.harness import VOCABULARY

EOS, END_OF_TURN = 0, 1
# As in a byte-level vocabulary, Ġ is a space. The model's head is wider than this.
PIECES = ["<eos>", "<turn>", "Ġ", *map(chr, range(33, 127)), '":', '",', '{"', "ab", "12", "true", "false"]
ID = {piece: token for token, piece in enumerate(PIECES)}
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "flags": {"type": "array", "items": {"type": "boolean"}, "minItems": 3, "maxItems": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
    },
    "required": ["name", "flags", "age"],
    "additionalProperties": False,
}
JSON = LLMatcher.grammar_from_json_schema(SCHEMA, overrides={"whitespace_flexible": False})
regex = LLMatcher.grammar_from_regex


def vocabulary():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ID, [("a", "b"), ("1", "2")]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(PIECES[:2])
    return Vocabulary(backend.to_str(), EOS)


WORDS = {"tokenizer_size": len(PIECES), "vocabulary": vocabulary()}


def ask(grammar=None, prompt=range(20, 45), **fields):
    return prompt, {"max_tokens": 90, "grammar": grammar, "stop_token_ids": frozenset([EOS, END_OF_TURN])} | fields


def text(reply):
    return "".join(PIECES[token] for token in reply.tokens if token > END_OF_TURN).replace("Ġ", " ")


MIXED = [
    ask(JSON, temperature=1.0, n=18, logprobs=2),
    ask(JSON, range(5, 70), repetition_penalty=1.2, logit_bias={EOS: 100.0, VOCABULARY - 1: 100.0}),
    ask(None, temperature=1.0, max_tokens=40, logit_bias=dict.fromkeys(range(10, 13), 6.0)),
    ask(regex("(xyz ){9}[xy]*"), logit_bias={END_OF_TURN: 100.0}, min_tokens=41),
    ask(None, logit_bias={EOS: 100.0, 9: 50.0}, min_tokens=22),
]
