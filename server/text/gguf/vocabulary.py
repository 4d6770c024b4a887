"""A GGUF's tokens, and the role of each. Converters often leave a role out, so llama.cpp also goes by spelling."""

import re
from collections.abc import Mapping
from typing import Any

NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4
_PADDING = re.compile(r"\[PAD\d+\]|<dummy\d+>")
_ENDS = (
    "</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>", "[e~[",
    "<EOT>", "_<EOT>", "[EOT]", "<|eot|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|im_end|>", "<|ifm|im_end|>",
    "<end_of_turn>", "<end_of_utterance>", "<turn|>",
    "<|tool_response>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>",
)  # fmt: skip
_INFILL = {
    "fim_pre": (
        "<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<｜fim▁begin｜>", "▁<PRE>", "<PRE>", "<|code_prefix|>",
        "<|prefix|>",
    ),
    "fim_suf": (
        "<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<｜fim▁hole｜>", "▁<SUF>", "<SUF>", "<|code_suffix|>",
        "<|suffix|>",
    ),
    "fim_mid": (
        "<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<｜fim▁end｜>", "▁<MID>", "<MID>", "<|code_middle|>",
        "<|middle|>",
    ),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}  # fmt: skip
_FORMER_NAMES = {"fim_pre": "prefix", "fim_suf": "suffix", "fim_mid": "middle"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}


class GgufVocabulary:
    """The tokens in a GGUF's metadata. A file without tokens gives an empty vocabulary."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata
        self.pieces = [str(piece) or f"[EMPTY_{token}]" for token, piece in enumerate(self.array("tokens"))]
        # Converters fill the list up to the embeddings' rows. Left in, such rows could be sampled and written out.
        while self.pieces and _PADDING.fullmatch(self.pieces[-1]):
            self.pieces.pop()
        self.ids = {piece: token for token, piece in enumerate(self.pieces)}

    def get(self, key: str, default: Any = None) -> Any:
        """The value of `tokenizer.ggml.KEY`."""
        return self._metadata.get(f"tokenizer.ggml.{key}", default)

    def array(self, key: str) -> list[Any]:
        values = self.get(key)
        return values if isinstance(values, list) else []

    def token(self, role: str) -> int | None:
        """The token with a role such as bos, eot or fim_pre."""
        candidates = [self.get(f"{name}_token_id") for name in (_FORMER_NAMES.get(role, role), role)]
        candidates += map(self.ids.get, _INFILL.get(role, ()))
        if self.get("model") == "llama":
            candidates.append(_SENTENCEPIECE_IDS.get(role))
        return next((each for each in candidates if isinstance(each, int) and 0 <= each < len(self.pieces)), None)

    def end_ids(self) -> frozenset[int]:
        """Every token that ends a generation."""
        named = map(self.token, ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"))
        ends = {token for token in (*named, *map(self.ids.get, _ENDS)) if token is not None}
        has = self.ids.keys()
        if has & {"<|call|>", "<|calls|>"} and has & {"<|return|>", "<|flush|>"}:
            ends -= {self.ids.get("<|end|>")}  # in Harmony, it ends one of the several messages of a reply
        return frozenset(ends - {self._strikethrough()})

    def types(self) -> list[int]:
        """The type of each token. One that has a role is a control token, whatever the file says."""
        types = self.array("token_type")[: len(self.pieces)] or [NORMAL] * len(self.pieces)
        if len(types) < len(self.pieces):
            raise ValueError(f"it has {len(self.pieces)} tokens, but types for only {len(types)}")
        for token in (*map(self.ids.get, _ENDS), *map(self.token, _INFILL)):
            if token is not None:
                types[token] = NORMAL if token == self._strikethrough() else CONTROL
        return types

    def _strikethrough(self) -> int | None:
        """The id of </s> where that is only HTML, as in Gemma 4 and Beam."""
        return self.ids.get("</s>") if self.ids.keys() & {"<|tool_response>", '<rfl:parameter name="'} else None


def as_converted(ids: Mapping[str, int], rows: int) -> dict[int, str]:
    """What a vocabulary and its GGUF have in common: converters cut or pad to the rows, and respell some spaces."""
    return {
        token: piece.replace("▁", " ") for piece, token in ids.items() if token < rows and not _PADDING.fullmatch(piece)
    }
