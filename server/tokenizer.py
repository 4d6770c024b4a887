"""A model's tokenizer: text to ids, and each id to the bytes that it stands for."""

import json
import re
import threading
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from config.errors import StartupError
from engine.messages import Vocabulary
from engine.models.own_code import untrusted
from server.hub import own_classes

_LONG_TEXT, _SLICE = 1 << 20, 1 << 16  # characters; tokenizing takes hundreds of bytes for each
_SAMPLE = "Hello, World!  It's 12345 o'clock.\n\tcafé 世界"
_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level vocabularies spell a printable byte as itself, and the others, in order, as the characters from U+0100 up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Tokenizer:
    """Safe to use from several threads: nothing changes the back end after it is set up."""

    def __init__(self, pretrained: Any) -> None:
        self.pretrained = pretrained  # transformers' tokenizer, which holds the chat template
        self.backend: tokenizers.Tokenizer = pretrained.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        self.eos_id: int | None = pretrained.eos_token_id
        self._bos_id: int | None = pretrained.bos_token_id
        self.added: dict[int, tokenizers.AddedToken] = self.backend.get_added_tokens_decoder()
        self.special_ids = frozenset(token for token, added in self.added.items() if added.special)
        vocabulary: dict[str, int] = self.backend.get_vocab()
        self.size = max(vocabulary.values()) + 1
        self._longest_piece = max(map(len, vocabulary))
        # Decoders come in many nestings, so they are told apart by what they do.
        self._byte_level = self._decode(["a", "Ġb"]) == "a b"
        self._byte_fallback = self._decode(["a", "<0x41>"]) == "aA"
        self.pads_start = self._decode(["▁a"]) == "a"  # the space in a text's first token is not part of the text
        self._bytes: dict[int, bytes] = {}
        self._long_texts = threading.Lock()

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.backend.to_str(), self.eos_id)

    def fewest_tokens(self, characters: int) -> int:
        """A lower bound on the tokens in a text of this length."""
        return -(-characters // self._longest_piece)

    def fewest_tokens_in(self, text: str, enough: int) -> int:
        """A closer bound for a very long text, from tokenizing slices of it until the bound is above `enough`."""
        fewest, counted = self.fewest_tokens(len(text)), 0
        if len(text) > _LONG_TEXT:
            for start in range(0, len(text), _SLICE):
                if fewest > enough:
                    break
                counted += len(self.encode(text[start : start + _SLICE], add_special_tokens=False))
                fewest = max(fewest, counted // 4)  # cuts and escapes add tokens, but never so many
        return fewest

    def turn(self, text: str) -> AbstractContextManager[object]:
        """Long texts are tokenized one at a time, so that their memory does not grow with the number of threads."""
        return self._long_texts if len(text) > 4 * _SLICE else nullcontext()

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """Control tokens' spellings become control tokens."""
        with self.turn(text):  # only the batch methods release the GIL
            ids: list[int] = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        if add_special_tokens and ids[:2] == [self._bos_id] * 2 and not text.startswith(self.pretrained.bos_token * 2):
            del ids[0]  # the text brought its own
        return ids

    def token_bytes(self, token: int) -> bytes:
        """What the token adds in the middle of a text. It may be part of a character."""
        if (known := self._bytes.get(token)) is None:
            known = self._bytes[token] = self._spell(token)
        return known

    def _spell(self, token: int) -> bytes:
        piece: str = self.backend.id_to_token(token) or ""
        if not piece or token in self.special_ids or (self._byte_level and token in self.added):
            return piece.encode()
        if self._byte_level:
            return bytes(map(_BYTE_OF.__getitem__, piece)) if _BYTE_OF.keys() >= set(piece) else piece.encode()
        if self._byte_fallback and (match := _BYTE_PIECE.fullmatch(piece)):
            return bytes.fromhex(match[1])
        return self._decode(["a", piece]).removeprefix(self._decode(["a"])).encode()

    def _decode(self, pieces: list[str]) -> str:
        decoder = self.backend.decoder
        return str(decoder.decode(pieces)) if decoder else " ".join(pieces)


def load_tokenizer(folder: Path, trust: bool = False) -> Tokenizer:
    """`trust` lets the model's own tokenizer class run."""
    from transformers import AutoTokenizer

    own = bool(own_classes(folder / "tokenizer_config.json"))
    try:
        pretrained = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust and own)
        if trust and own:
            _check_own_class(pretrained)
        tokenizer = Tokenizer(pretrained)
    except Exception as error:  # the Rust library raises plain Exception
        if own and not trust:
            raise untrusted(f"The tokenizer in {folder}") from error
        reason = " ".join(str(error).split())
        raise StartupError(f"Cannot load the tokenizer in {folder}, which needs a tokenizer.json: {reason}") from error
    if tokenizer.size <= len(tokenizer.added):  # without its files, transformers builds an empty tokenizer
        raise StartupError(f"{folder} holds no tokenizer. It needs a tokenizer.json.")
    if not tokenizer.pretrained.chat_template and (path := folder / "chat_template.json").is_file():
        try:  # a multimodal checkpoint may keep the template with its processor
            tokenizer.pretrained.chat_template = json.loads(path.read_bytes())["chat_template"]
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise StartupError(f"Cannot read a chat template from {path}: {error!r}") from error
    return tokenizer


def _check_own_class(pretrained: Any) -> None:
    """Only the back end that a class sets up is used from here on, so its Python must add nothing to the ids."""
    backend = getattr(pretrained, "backend_tokenizer", None)
    if backend is None or backend.encode(_SAMPLE).ids != pretrained.encode(_SAMPLE):
        raise ValueError(f"its own class {type(pretrained).__name__} tokenizes in Python, which Octavo cannot follow.")
