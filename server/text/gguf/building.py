"""Builds the tokenizer of a GGUF, so that it gives the ids that llama.cpp gives."""

import re
from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from server.text.gguf.pre_tokenizers import PRE_TOKENIZERS, PreTokenizerRule
from server.text.gguf.vocabulary import CONTROL, UNKNOWN, USER_DEFINED, GgufVocabulary
from server.text.tokenizer import Tokenizer

_TEMPLATE = "tokenizer.chat_template"
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


def build_tokenizer(metadata: Mapping[str, Any]) -> Tokenizer:
    """Builds the tokenizer that the metadata describes.

    Raises ValueError, with a clause that says why, rather than guess at a rule.
    """
    from transformers import PreTrainedTokenizerFast

    vocabulary = GgufVocabulary(metadata)
    rule = find_pre_tokenizer(vocabulary)
    types = vocabulary.types()
    if len(vocabulary.ids) < len(vocabulary.pieces):
        twice = next(piece for token, piece in enumerate(vocabulary.pieces) if vocabulary.ids[piece] != token)
        raise ValueError(f"it has the token {twice!r} twice")
    # transformers copies the back end that it is given, which takes seconds once that holds a large vocabulary.
    pretrained: Any = PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(models.BPE()))  # type: ignore[no-untyped-call]
    backend = pretrained.backend_tokenizer
    if rule is None:
        merges = _merges_by_score(vocabulary, types)
        _set_characters(backend, vocabulary, merges, space_prefix=vocabulary.get("add_space_prefix", True))
    elif rule.byte_level:
        _set_bytes(backend, vocabulary, rule)
    else:
        _set_characters(backend, vocabulary, _listed_merges(vocabulary), space_prefix=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence(_cuts(rule))
    backend.add_tokens(_added_tokens(vocabulary, types, str(metadata.get("general.name", ""))))

    adds_bos = vocabulary.get("add_bos_token", rule is None or rule.adds_bos) or vocabulary.get("model") == "gemma4"
    first = vocabulary.token("bos") if adds_bos else None
    last = vocabulary.token("eos") if vocabulary.get("add_eos_token") else None
    backend.post_processor = _surrounding(vocabulary, first, last)
    for attribute, role in _ROLES.items():
        if (token := vocabulary.token(role)) is not None:
            setattr(pretrained, attribute, vocabulary.pieces[token])
    pretrained.chat_template = _chat_templates(metadata)
    infill_ids = [vocabulary.token(role) for role in ("fim_pre", "fim_suf", "fim_mid")]
    infill = tuple(vocabulary.pieces[token] for token in infill_ids if token is not None)
    return Tokenizer(pretrained, chat_start=first, infill=infill)


def find_pre_tokenizer(vocabulary: GgufVocabulary) -> PreTokenizerRule | None:
    """The rule that cuts text into words, or None for SentencePiece, which merges across words.

    Raises ValueError for a kind that is not known.
    """
    model = vocabulary.get("model")
    if model in (None, "none", "no_vocab") or not vocabulary.pieces:
        raise ValueError("it holds none")
    if model not in ("llama", "gpt2", "gemma4"):
        raise ValueError(f"its tokenizer model is {model!r}, and Octavo knows only gpt2, llama and gemma4")
    if model == "llama":
        return None
    name = "gemma4" if model == "gemma4" else vocabulary.get("pre")
    if not name:
        raise ValueError("it does not name its pre-tokenizer (tokenizer.ggml.pre)")
    if name not in PRE_TOKENIZERS:
        raise ValueError(f"its pre-tokenizer is {name!r}, which Octavo does not know")
    return PRE_TOKENIZERS[name]


def _set_bytes(backend: tokenizers.Tokenizer, vocabulary: GgufVocabulary, rule: PreTokenizerRule) -> None:
    """Sets the back end up to merge bytes, as GPT-2 does."""
    backend.model = models.BPE(vocabulary.ids, _listed_merges(vocabulary), ignore_merges=rule.whole_words)
    steps = [*_cuts(rule), pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    if lacking := sorted(set(pre_tokenizers.ByteLevel.alphabet()) - vocabulary.ids.keys()):
        # A byte without a token is dropped, but what stood on either side of it is not merged.
        steps.append(pre_tokenizers.Split(Regex(f"[{re.escape(''.join(lacking))}]"), "removed"))
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    backend.decoder = decoders.ByteLevel()


def _set_characters(
    backend: tokenizers.Tokenizer, vocabulary: GgufVocabulary, merges: list[tuple[str, str]], space_prefix: bool
) -> None:
    """Sets the back end up to merge characters, with ▁ for a space and bytes as the fallback."""
    unknown_id = vocabulary.token("unknown")
    unknown = None if unknown_id is None else vocabulary.pieces[unknown_id]
    backend.model = models.BPE(vocabulary.ids, merges, unk_token=unknown, byte_fallback=True)
    # A normalizer sees each stretch between two added tokens by itself, so that each gets the prefix.
    prefix = [normalizers.Prepend("▁")] if space_prefix else []
    backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    strip = [decoders.Strip(" ", left=1)] if space_prefix else []
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *strip])


def _cuts(rule: PreTokenizerRule) -> list[pre_tokenizers.PreTokenizer]:
    return [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]


def _listed_merges(vocabulary: GgufVocabulary) -> list[tuple[str, str]]:
    """The merges that the file lists, without those of tokens that it lacks."""
    if not (listed := vocabulary.array("merges")):
        raise ValueError("it has no merges")
    ids = vocabulary.ids
    merges = []
    for merge in dict.fromkeys(listed):  # of a repeated merge, the first counts
        cut = merge.find(" ", 1)
        left, right = merge[:cut], merge[cut + 1 :]
        if left in ids and right in ids and left + right in ids:
            merges.append((left, right))
    return merges


def _merges_by_score(vocabulary: GgufVocabulary, types: list[int]) -> list[tuple[str, str]]:
    """The merges that do what SentencePiece does with the file's scores.

    SentencePiece joins whichever two neighbours make the token with the best score, and of equals the leftmost.
    A list of merges cannot say "leftmost". It matters in runs of spaces, whose tokens share one score, and there
    putting the longest left part first comes to the same. Other equals go by their ids, which is their trained order.
    """
    ids = vocabulary.ids
    scores = vocabulary.array("scores")
    if len(scores) < len(ids):
        raise ValueError(f"it has {len(ids)} tokens, but scores for only {len(scores)}")
    ranked = [
        (-scores[token], token if piece.strip("▁") else len(ids), -cut, piece[:cut], piece[cut:])
        for piece, token in ids.items()
        if types[token] != CONTROL
        for cut in range(1, len(piece))
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    return [(left, right) for *_, left, right in sorted(ranked)]


def _added_tokens(vocabulary: GgufVocabulary, types: list[int], model_name: str) -> list[AddedToken]:
    """The tokens that are found in a text before it is cut into words."""
    # Phi-3's tokens swallow the white space after them. A GGUF has no field for that.
    strips = bool(re.search("phi-?3", model_name, re.IGNORECASE))
    return [
        AddedToken(
            piece,
            special=kind != USER_DEFINED,
            normalized=False,
            rstrip=strips and piece not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for piece, kind in zip(vocabulary.pieces, types, strict=True)
        if kind in (UNKNOWN, CONTROL, USER_DEFINED)
    ]


def _surrounding(vocabulary: GgufVocabulary, first: int | None, last: int | None) -> processors.PostProcessor:
    """The step that puts these tokens before and after a text.

    Its template has names of its own for the tokens, since their spellings could be taken for its syntax.
    """
    named = {name: token for name, token in (("first", first), ("last", last)) if token is not None}
    return processors.TemplateProcessing(
        single=[part for part in ("first", "$A", "last") if part in (*named, "$A")],
        special_tokens=[
            {"id": name, "ids": [token], "tokens": [vocabulary.pieces[token]]} for name, token in named.items()
        ],
    )


def _chat_templates(metadata: Mapping[str, Any]) -> dict[str, str] | str | None:
    """The file's chat template, or all of them by name if it has several."""
    default: str | None = metadata.get(_TEMPLATE)
    named = {key.removeprefix(f"{_TEMPLATE}."): metadata[key] for key in metadata if key.startswith(f"{_TEMPLATE}.")}
    if not named:
        return default
    return {"default": default} | named if default else named
