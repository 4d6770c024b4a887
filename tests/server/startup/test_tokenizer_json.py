"""A tokenizer.json is used as it is written, but for the faults that published ones are known to have."""

import json
import shutil

import pytest
import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from config.errors import StartupError
from config.settings import Settings
from server.startup.hub import fetch_model
from server.startup.model_set import ModelSet
from server.startup.tokenizer_files import load_tokenizer
from tests.e2e.live import MODEL
from tests.engine.adapters import save_adapter
from tests.engine.harness import random_model

START, SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?", r"[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
GPT4 = START + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+" + SPACES
QWEN2 = START + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+" + SPACES
QWEN3_5 = START + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+" + SPACES
MISTRALS_TOKENS = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]


def byte_level(pattern=GPT4, special=("<s>", "</s>"), dropout=None):
    """Cuts digits into threes, as granite's does. Left whole, 2023 would be merged into 20 and 23."""
    merges = [("2", "0"), ("2", "3"), ("20", "2")]
    pieces = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, dropout=dropout))
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), to_bytes])
    backend.decoder, backend.post_processor = decoders.ByteLevel(), processors.ByteLevel()
    backend.add_special_tokens(list(special))
    return backend


def llama_2(normalized=False):
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", "▁a", "<", "/", "s", ">"]
    backend = tokenizers.Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, [("▁", "a")]))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens([AddedToken(piece, normalized=normalized, special=True) for piece in pieces[:3]])
    return backend


def bert(lowercase):
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "Paris", "paris"]
    backend = tokenizers.Tokenizer(models.WordPiece({piece: token for token, piece in enumerate(pieces)}))
    backend.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    return backend


def save(folder, backend, model_type=None, **config):
    folder.mkdir(exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if model_type:
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return folder


def pieces(tokenizer, text, add_special_tokens=False):
    return [tokenizer.piece(token) for token in tokenizer.encode(text, add_special_tokens)]


def words(tokenizer, text):
    return [text[start:end] for _, (start, end) in tokenizer.backend.pre_tokenizer.pre_tokenize_str(text)]


@pytest.mark.parametrize("named", ["GPT2Tokenizer", "Qwen2Tokenizer", "LlamaTokenizerFast", "Unheard", None])
@pytest.mark.parametrize("model_type", [None, "gpt2", "mistral"])
def test_the_files_rules_hold_whatever_class_or_family_is_named(tmp_path, named, model_type):
    tokenizer = load_tokenizer(save(tmp_path, byte_level(), model_type, tokenizer_class=named))
    assert pieces(tokenizer, "2023") == ["202", "3"]
    assert tokenizer.size == byte_level().get_vocab_size()
    assert tokenizers.Tokenizer.from_str(tokenizer.vocabulary.tokenizer_json).encode("2023").tokens == ["202", "3"]


def test_they_hold_in_an_adapters_folder_and_in_one_that_the_setting_names(tmp_path):
    base = random_model(tmp_path / "base", vocab_size=261, num_hidden_layers=1)
    base.name_or_path = str(tmp_path / "base")
    save_adapter(base, tmp_path / "adapter")
    folder = str(save(tmp_path / "adapter", byte_level(), tokenizer_class="GPT2Tokenizer"))
    for settings in Settings(model=folder), Settings(model=base.name_or_path, tokenizer=folder):
        assert pieces(ModelSet(settings, serving=True).tokenizer, "2023") == ["202", "3"]


def test_truncation_padding_and_dropout_are_left_out(tmp_path):
    backend = byte_level(dropout=1.0)
    backend.enable_truncation(1)
    backend.enable_padding(length=8, pad_token="</s>")
    assert pieces(load_tokenizer(save(tmp_path, backend)), "2023") == ["202", "3"]


def test_the_class_names_the_special_tokens_that_the_config_does_not(tmp_path):
    backend = byte_level(special=["<|endoftext|>"])
    assert load_tokenizer(save(tmp_path, backend, "gpt2")).eos_id == 0
    assert load_tokenizer(save(tmp_path, backend, "gpt2", eos_token=None)).eos_id is None


def test_a_token_that_only_the_config_lists_has_the_id_that_it_gives(tmp_path):
    listed = {"261": {"content": "<think>", "special": False, "normalized": False}}
    assert load_tokenizer(save(tmp_path, byte_level(), added_tokens_decoder=listed)).encode("<think>", False) == [261]


def test_mistrals_vocabulary_is_cut_as_tekken_does_even_without_the_models_config(tmp_path):
    tokenizer = load_tokenizer(save(tmp_path, byte_level(special=MISTRALS_TOKENS)))
    assert words(tokenizer, "'The' iPad 2023") == ["'The", "'", " i", "Pad", " ", "2", "0", "2", "3"]


def test_a_qwen3_5_that_was_saved_with_qwen2s_pattern_keeps_vowel_signs_in_their_word(tmp_path):
    assert words(load_tokenizer(save(tmp_path, byte_level(QWEN2), pretokenize_regex=QWEN3_5)), "हिन्दी") == ["हिन्दी"]
    assert len(words(load_tokenizer(save(tmp_path, byte_level(QWEN2))), "हिन्दी")) > 1


@pytest.mark.parametrize(
    ("named", "adds", "expected"),
    [("LlamaTokenizerFast", True, ["<s>", "a"]), ("LlamaTokenizerFast", False, ["a"]), ("GPT2Tokenizer", True, ["a"])],
)
def test_a_start_token_that_only_the_config_asks_for_is_added_as_deepseek_was_trained(tmp_path, named, adds, expected):
    tokenizer = load_tokenizer(save(tmp_path, byte_level(), tokenizer_class=named, bos_token="<s>", add_bos_token=adds))
    assert pieces(tokenizer, "a", add_special_tokens=True) == expected
    assert pieces(tokenizer, "a") == ["a"]


@pytest.mark.parametrize("normalized", [False, True])
def test_llama_2_has_a_space_before_each_stretch_of_text_as_sentencepiece_gave_it(tmp_path, normalized):
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "add_bos_token": True}
    tokenizer = load_tokenizer(save(tmp_path, llama_2(normalized), **config))
    assert pieces(tokenizer, "a</s><s>a", add_special_tokens=True) == ["<s>", "▁a", "</s>", "<s>", "▁a"]
    assert pieces(tokenizer, " a") == ["▁", "▁a"]


@pytest.mark.parametrize(
    ("lowercase", "config", "expected"),
    [(False, {}, "Paris"), (True, {}, "paris"), (True, {"do_lower_case": False}, "Paris")],
)
def test_a_berts_file_says_whether_it_is_cased_unless_its_config_does(tmp_path, lowercase, config, expected):
    tokenizer = load_tokenizer(save(tmp_path, bert(lowercase), "bert", **config))
    assert pieces(tokenizer, "Paris") == [expected]
    assert "token_type_ids" in tokenizer.pretrained.model_input_names


def test_a_folder_with_only_a_bare_vocabulary_still_has_a_tokenizer(tmp_path):
    published = fetch_model(MODEL, weights=False)
    load_tokenizer(published).backend.model.save(str(tmp_path))
    shutil.copy(published / "tokenizer_config.json", tmp_path)
    assert pieces(load_tokenizer(tmp_path), "Hello world<|im_end|>") == ["Hello", "Ġworld", "<|im_end|>"]


def test_a_config_that_is_no_json_is_refused_with_its_folder(tmp_path):
    (save(tmp_path, byte_level()) / "tokenizer_config.json").write_text("{")
    with pytest.raises(StartupError, match="Cannot load the tokenizer"):
        load_tokenizer(tmp_path)
