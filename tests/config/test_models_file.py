"""The file of several models, and the settings for adapters and images."""

import pytest

from config.errors import SettingError
from config.models_file import read_models_file
from config.settings import Settings

FILE = """
# What the assistant needs

[chat]
model = "acme/chat"
max-model-len = "8K"
kv_cache_budget = 1048576
enable-prefix-caching = false
lora-modules = { sql = "./sql" }
default-chat-template-kwargs = { enable_thinking = false }

["acme/embed-1.5"]
threads = 1
"""


def read(folder, text, encoding="utf-8", **settings):
    (path := folder / "models.toml").write_bytes(text.encode(encoding))
    return read_models_file(Settings(models=str(path), **settings))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_table_overrides_the_servers_settings_however_the_file_was_saved(tmp_path, encoding):
    server = {"threads": 4, "revision": "v1", "memory_limit": "1GB", "api_key": "one,two"}
    models = read(tmp_path, FILE.replace("\n", "\r\n"), encoding, **server)
    chat, embed = models["chat"], models["acme/embed-1.5"]
    assert (chat.model, chat.max_model_len, chat.kv_cache_budget, chat.threads) == ("acme/chat", 8192, 1 << 20, 4)
    assert (chat.adapters, chat.default_chat_template_kwargs) == ({"sql": "./sql"}, {"enable_thinking": False})
    assert (embed.model, embed.threads, embed.enable_prefix_caching) == ("acme/embed-1.5", 1, True)
    assert (chat.enable_prefix_caching, chat.revision, chat.memory_limit, chat.api_key) == (
        False,
        None,
        None,
        ("one", "two"),
    )


def test_a_file_in_another_encoding_is_refused_with_the_fix(tmp_path):
    with pytest.raises(SettingError, match="save the file as UTF-8"):
        read(tmp_path, FILE, "utf-16")


def test_a_value_that_looks_like_a_number_or_a_date_stays_as_written(tmp_path):
    text = "[a]\nrevision = 3.10\ntokenizer-revision = 2026-01-02\noverride-generation-config = { top_p = 0.50 }"
    model = read(tmp_path, text)["a"]
    assert (model.revision, model.tokenizer_revision) == ("3.10", "2026-01-02")
    assert model.override_generation_config == {"top_p": 0.5}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "names no model"),
        ("[a\n", "line 1"),
        ("threads = 2", "outside any model's table"),
        ("[a]\nport = 1", "Give it as --port"),
        ("[a]\napi-key = 'hidden'", "holds for the whole server"),
        ("[a]\nthread = 1", "Did you mean threads"),
        ("[qwen3.5]\nthreads = 1", 'needs quotes: ["qwen3.5"]'),
        ("[a]\nthreads = 0", "Invalid threads '0' (from [a] in"),
        ("[a]\n[b]\nlora-modules = ['a=./x']", "both [a] and [b] serve a model named 'a'"),
    ],
)
def test_a_faulty_file_is_refused_with_its_place(tmp_path, text, words):
    with pytest.raises(SettingError) as refusal:
        read(tmp_path, text)
    assert words in str(refusal.value) and "hidden" not in str(refusal.value)


@pytest.mark.parametrize("given", ["4", '{"image": 4, "video": 0}', "image=4,video=1", '{"image": {"count": 4}}'])
def test_the_limit_on_images_is_read_in_each_of_vllms_forms(given):
    assert Settings(limit_mm_per_prompt=given).limit_mm_per_prompt == 4
