"""Loads a tokenizer.json as it is written, and mends the few faults that published ones are known to have.

transformers' AutoTokenizer keeps only the vocabulary of such a file, and takes the rules that cut up a text from a
Python class, which is often another model's. Here that class only gives defaults for what the config leaves out.
"""

import inspect
import json
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers, processors

_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT4_WORDS = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_QWEN2_WORDS = _GPT4_WORDS.replace("{1,3}", "")
_TEKKEN_WORDS = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
_TEKKEN_IDS = {"<s>": 1, "</s>": 2, "[INST]": 3, "[/INST]": 4}
# Up to transformers 4, these classes followed the config's add_bos_token, so their files did not have to.
_CLASSES_ADDING_BOS = ("LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer", "CohereTokenizer", "GPTNeoXTokenizer")
_BERT_OPTIONS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def load_tokenizer_json(folder: Path, config: dict[str, Any], usual_class: Any) -> Any:
    """Returns transformers' tokenizer around the folder's tokenizer.json.

    `config` is its tokenizer_config.json, and `usual_class` the class that transformers has for it, or None.
    """
    from transformers import TokenizersBackend

    # This class leaves the file's rules alone. It adds the tokens that only the config lists, as in training.
    pretrained: Any = TokenizersBackend.from_pretrained(folder, fix_mistral_regex=False)
    backend = pretrained.backend_tokenizer
    if usual_class:
        _take_defaults(pretrained, config, usual_class)
        if usual_class.__name__ in _CLASSES_ADDING_BOS and config.get("add_bos_token"):
            _start_with_bos(backend, pretrained.bos_token)
        if "do_lower_case" in inspect.signature(usual_class).parameters:
            _follow_bert_options(backend, config)
    _mend_pre_tokenizer(backend, config)
    _match_control_tokens_anywhere(backend)
    if isinstance(backend.model, models.BPE):
        backend.model.dropout = None  # a training aid, which would give one text different ids each time
    return pretrained


def _take_defaults(pretrained: Any, config: dict[str, Any], usual_class: Any) -> None:
    """Names the special tokens that the config does not, as GPT-2's names none, and says if there are token types."""
    backend = pretrained.backend_tokenizer
    parameters = inspect.signature(usual_class).parameters
    for role in _ROLES:
        if role in config or role not in parameters or getattr(pretrained, role):
            continue
        spelling = parameters[role].default
        if isinstance(spelling, str) and (token := backend.token_to_id(spelling)) is not None:
            setattr(pretrained, role, spelling)
            if token not in backend.get_added_tokens_decoder():
                backend.add_special_tokens([spelling])
    if "model_input_names" not in config:
        pretrained.model_input_names = list(usual_class.model_input_names)


def _start_with_bos(backend: tokenizers.Tokenizer, bos: str | None) -> None:
    """Has a text begin with the start token where the file adds no token at all, as DeepSeek's does not."""
    if bos and not backend.num_special_tokens_to_add(is_pair=False):
        backend.post_processor = processors.TemplateProcessing(
            single="bos $A",
            pair="bos $A bos:1 $B:1",
            special_tokens=[{"id": "bos", "ids": [backend.token_to_id(bos)], "tokens": [bos]}],
        )


def _follow_bert_options(backend: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
    """Lets a BERT's config say whether text is cased. transformers has always done so, also while the model trained."""
    if isinstance(normalizer := backend.normalizer, normalizers.BertNormalizer):
        for option, attribute in _BERT_OPTIONS.items():
            if config.get(option) is not None:
                setattr(normalizer, attribute, bool(config[option]))


def _mend_pre_tokenizer(backend: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
    """Replaces the pattern that cuts text into words, where a converter has written another model's."""
    steps: Any = backend.pre_tokenizer
    if not isinstance(steps, pre_tokenizers.Sequence):
        return
    described = json.loads(steps.__getstate__())["pretokenizers"]
    written = described[0].get("pattern", {}).get("Regex") if described else None
    if written == _GPT4_WORDS and all(backend.token_to_id(piece) == token for piece, token in _TEKKEN_IDS.items()):
        right = _TEKKEN_WORDS  # Mistral Small 3 was trained with the pattern of its tekken.json
    elif written == _QWEN2_WORDS and config.get("pretokenize_regex"):
        right = config["pretokenize_regex"]  # a Qwen3.5 that was saved again through Qwen2's class
    else:
        return
    steps[0] = pre_tokenizers.Split(Regex(right), "isolated")


def _match_control_tokens_anywhere(backend: tokenizers.Tokenizer) -> None:
    """Finds special tokens in the raw text. Early Llama files look for `▁</s>`, and so miss one that follows a word."""
    if backend.normalizer is None or backend.normalizer.normalize_str("a") != "▁a":
        return
    for added in backend.get_added_tokens_decoder().values():
        if added.special and added.normalized:
            flags = {"single_word": added.single_word, "lstrip": added.lstrip, "rstrip": added.rstrip}
            backend.add_special_tokens([AddedToken(added.content, normalized=False, special=True, **flags)])
    backend.normalizer = backend.normalizer  # setting it has the library forget how it had spelled those tokens
