"""Prompts for filling in the middle, for a model whose vocabulary has the tokens."""

from dataclasses import dataclass
from enum import Enum, auto

from server.text.tokenizer import Tokenizer


class _Text(Enum):
    """The place in a prompt of the caller's text on each side of the gap."""

    BEFORE = auto()
    AFTER = auto()


_Parts = tuple[str | _Text, ...]


def _prefix_first(prefix: str, suffix: str, middle: str) -> _Parts:
    return (prefix, _Text.BEFORE, suffix, _Text.AFTER, middle)


_PROMPTS: list[_Parts] = [
    _prefix_first("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite
    _prefix_first("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder
    _prefix_first("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    ("[SUFFIX]", _Text.AFTER, "[PREFIX]", _Text.BEFORE),  # Codestral
]
_ENDS = ("<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<|file_sep|>", "<file_sep>", "<|file_separator|>")


@dataclass(frozen=True)
class Infill:
    """How one model is asked to fill a gap."""

    parts: _Parts  # its tokens, and the places of the two texts
    end_ids: frozenset[int]  # a model may end the middle with any of these, rather than with its usual EOS

    def prompt(self, before: str, after: str) -> str:
        texts = {_Text.BEFORE: before, _Text.AFTER: after}
        return "".join(texts[part] if isinstance(part, _Text) else part for part in self.parts)


def find_infill(tokenizer: Tokenizer) -> Infill | None:
    """The first kind of prompt whose tokens are all in the vocabulary."""
    ids = {added.content: token for token, added in tokenizer.added.items()}
    prompts = list(_PROMPTS)
    if len(tokenizer.infill) == 3:
        prefix, suffix, middle = tokenizer.infill
        prompts.append(_prefix_first(prefix, suffix, middle))
    for parts in prompts:
        tokens = [part for part in parts if isinstance(part, str)]
        if all(token in ids for token in tokens):
            return Infill(parts, frozenset(ids[end] for end in (*_ENDS, *tokens) if end in ids))
    return None
