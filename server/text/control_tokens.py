"""Keeps a control token's spelling inside a message as plain text, while the template's own stay tokens.

Before rendering, a mark is put inside each spelling in a caller's text. The rendered prompt then goes to a twin of the
tokenizer, which finds the control tokens first, drops the marks second, and tokenizes what is left as usual. So the
caller's text gets the very ids that it would get if the tokenizer did not know those control tokens.
"""

import re
from collections.abc import Iterable
from typing import Any

import tokenizers
from tokenizers import normalizers

from server.text.tokenizer import Tokenizer

# Both are Unicode noncharacters. A caller's own _MARK travels as _MARK + _LITERAL.
_MARK = "\ufdd0"
_LITERAL = "\ufdd1"


class ControlTokens:
    """Escapes callers' text for one template, and tokenizes what the template makes of it."""

    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        self._tokenizer = tokenizer
        # Tags such as <tool_call> are not flagged as special, but a template that writes them gives them meaning.
        self._spellings = {
            token: added.content
            for token, added in tokenizer.added.items()
            if len(added.content.strip()) > 1 and (added.special or added.content in template)
        }
        self._any = _starts_of(self._spellings.values())
        self._special = _starts_of(text for token, text in self._spellings.items() if token in tokenizer.special_ids)
        self._beginnings = {text[:size] for text in self._spellings.values() for size in range(2, len(text))}
        self._longest = max(map(len, self._beginnings), default=0)

        original = tokenizer.backend
        self._twin = tokenizers.Tokenizer(original.model)  # shares the vocabulary
        drop = normalizers.Replace(tokenizers.Regex(f"{_MARK}(?!{_LITERAL})"), "")
        restore = normalizers.Replace(_MARK + _LITERAL, _MARK)
        usual = [] if original.normalizer is None else [original.normalizer]
        self._twin.normalizer = normalizers.Sequence([drop, restore, *usual])
        if original.pre_tokenizer is not None:
            self._twin.pre_tokenizer = original.pre_tokenizer
        self._twin.add_tokens(
            [
                tokenizers.AddedToken(
                    added.content,
                    single_word=added.single_word,
                    lstrip=added.lstrip,
                    rstrip=added.rstrip,
                    normalized=added.normalized and token not in self._spellings,
                )
                for token, added in tokenizer.added.items()
            ]
        )
        self._original_id = {self._twin.token_to_id(added.content): token for token, added in tokenizer.added.items()}

    def escape(self, text: str, from_model: bool = False) -> str:
        """Puts a mark inside each spelling of a control token.

        The model's earlier replies keep the tags that it can write as text: templates look for `</think>` there.
        """
        starts = self._special if from_model else self._any
        escaped = starts.sub(rf"\g<0>{_MARK}", text.replace(_MARK, _MARK + _LITERAL))
        # What the template writes next could complete a spelling, as in <parameter={{ name }}>.
        unfinished = any(text[-size:] in self._beginnings for size in range(2, min(len(text), self._longest) + 1))
        return escaped + _MARK if unfinished else escaped

    def escape_within(self, value: Any) -> Any:
        """Escapes every string in a JSON value, keys too."""
        if isinstance(value, dict):
            return {self.escape(key): self.escape_within(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape_within(item) for item in value]
        return self.escape(value) if isinstance(value, str) else value

    def encode(self, rendered: str) -> list[int]:
        """Tokenizes what a template made of escaped text."""
        if _MARK not in rendered:
            return self._tokenizer.encode(rendered, add_special_tokens=False)
        with self._tokenizer.long_text_lock(rendered):
            encoding = self._twin.encode_batch([rendered], add_special_tokens=False)[0]
        ids = []
        for twin_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            token = self._original_id.get(twin_id, twin_id)
            if token in self._spellings and self._spellings[token] not in rendered[start:end]:
                # Some vocabularies can build a control token out of ordinary pieces.
                ids += [piece.id for char in self._spellings[token] for piece in self._twin.model.tokenize(char)]
            else:
                ids.append(token)
        return ids


def _starts_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Matches the first character of each spelling, so that overlapping ones are all found."""
    tails: dict[str, list[str]] = {}
    for text in spellings:
        tails.setdefault(text[0], []).append(re.escape(text[1:]))
    return re.compile("|".join(f"{re.escape(first)}(?={'|'.join(rest)})" for first, rest in tails.items()) or "(?!)")
