"""Prompts for filling in the middle, for a model whose vocabulary has the tokens."""

from dataclasses import dataclass

from server.text.tokenizer import Tokenizer

# Each layout lists its tokens, with 0 for the text before the gap and 1 for the text after it.
_LAYOUTS: list[tuple[str | int, ...]] = [
    ("<|fim_prefix|>", 0, "<|fim_suffix|>", 1, "<|fim_middle|>"),  # Qwen, CodeGemma, Granite
    ("<fim_prefix>", 0, "<fim_suffix>", 1, "<fim_middle>"),  # StarCoder
    ("<\uff5cfim\u2581begin\uff5c>", 0, "<\uff5cfim\u2581hole\uff5c>", 1, "<\uff5cfim\u2581end\uff5c>"),  # DeepSeek
    ("[SUFFIX]", 1, "[PREFIX]", 0),  # Codestral
]
_ENDS = ("<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<|file_sep|>", "<file_sep>", "<|file_separator|>")


@dataclass(frozen=True)
class Infill:
    layout: tuple[str | int, ...]
    end_ids: frozenset[int]  # a model may end the middle with any of these, rather than with its usual EOS

    def prompt(self, before: str, after: str) -> str:
        return "".join(part if isinstance(part, str) else (before, after)[part] for part in self.layout)


def find_infill(tokenizer: Tokenizer) -> Infill | None:
    ids = {added.content: token for token, added in tokenizer.added.items()}
    layouts = list(_LAYOUTS)
    if len(tokenizer.infill) == 3:
        prefix, suffix, middle = tokenizer.infill
        layouts.append((prefix, 0, suffix, 1, middle))
    for layout in layouts:
        if all(part in ids for part in layout if isinstance(part, str)):
            return Infill(
                layout, frozenset(ids[end] for end in (*_ENDS, *layout) if isinstance(end, str) and end in ids)
            )
    return None
