import argparse
from pathlib import Path

import msgspec
import pytest
from structlog.testing import capture_logs

from config.errors import SettingError
from config.flags import add_flags, with_current_table
from config.report import log_ignored_settings
from config.settings import Settings


def refusal(load, *flags, **sources):
    with pytest.raises(SettingError) as caught:
        load(*flags, **sources)
    (line,) = str(caught.value).splitlines()
    return line


def test_the_defaults_serve_smollm2_on_loopback(load):
    settings = load()
    assert (settings.model, settings.host, settings.port) == ("HuggingFaceTB/SmolLM2-360M-Instruct", "127.0.0.1", 8000)
    assert (settings.kv_cache_budget, settings.max_body_bytes) == ("auto", 16_777_216)


def test_a_flag_beats_a_variable_which_beats_dotenv(load):
    assert load("--port", "1", OCTAVO_PORT="2", dotenv="OCTAVO_PORT=3").port == 1
    assert load(OCTAVO_PORT="2", dotenv="OCTAVO_PORT=3").port == 2
    assert load(dotenv="OCTAVO_PORT=3").port == 3


@pytest.mark.parametrize("empty", ["", "  "])
def test_an_empty_value_falls_through_to_the_next_source(load, empty):
    assert load("--port", empty, OCTAVO_PORT=empty, dotenv="OCTAVO_PORT=3").port == 3
    every = {f"OCTAVO_{name.upper()}": empty for name in Settings.model_fields}
    assert load(dotenv="OCTAVO_PORT=\nOCTAVO_THREADS", **every) == Settings()


def test_zero_is_a_value_and_not_unset(load):
    settings = load("--port", "0", "--kv-cache-budget", "0", OCTAVO_PORT="2", OCTAVO_PAGED_SLAB_BLOCKS="0")
    assert (settings.port, settings.kv_cache_budget, settings.paged_slab_blocks) == (0, 0, "0")


def test_another_programs_lines_in_dotenv_are_left_alone(load):
    assert load(dotenv="PORT=3000\nMODEL=theirs\nDATABASE_URL=x\nOCTAVO_THREADS=3") == Settings(threads=3)


def test_a_dotenv_that_is_not_text_is_one_clear_error(load):
    Path(".env").write_bytes(b"\xff\xfeO\x00C")
    assert "Cannot read .env" in refusal(load)


def test_the_model_may_be_an_argument_or_a_flag_but_not_two_models(load):
    assert load("a/b", OCTAVO_MODEL="c/d").model == load("--model", "a/b").model == "a/b"
    assert "given twice" in refusal(load, "a/b", "--model", "c/d")


@pytest.mark.parametrize(("text", "budget"), [("AUTO", "auto"), ("None", "none"), ("1.5 gib", 1_610_612_736)])
def test_the_budget_is_a_word_or_a_size_in_any_case(load, text, budget):
    assert load(OCTAVO_KV_CACHE_BUDGET=text).kv_cache_budget == budget


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("port", "65536", "0 to 65535"),
        ("port", "tcp://10.0.0.1:80", "0 to 65535"),
        ("threads", "0", "from 1 to"),
        ("threads", "two\nlines", "from 1 to"),
        ("dtype", "fp8", "auto, bfloat16, float16 (or half) or float32 (or float)"),
        ("device", "tpu", "Accepted: auto, cpu or cuda"),
        ("speculative-tokens", "0", "Accepted: auto, or an integer from 1 to 16"),
        ("max-num-seqs", "1.5", "a positive integer"),
        ("kv-cache-budget", "1,5GB", "ambiguous"),
        ("kv-cache-budget", "-1", "auto, none, or a size"),
        ("memory-limit", "auto", "a size"),
        ("max-body-bytes", "0", "above 0"),
        ("sse-keep-alive", "nan", "a number"),
        ("chat-template", "missing.jinja", "no such file"),
        ("chat-template", ".", "cannot be read"),
        ("override-generation-config", "{temperature: 1}", "not JSON"),
        ("override-generation-config", "[1]", "a JSON object"),
        ("override-generation-config", '{"top_p": 2}', "'top_p': input should be less than or equal to 1"),
        ("override-generation-config", '{"temperature": 500}', "less than or equal to 100"),
        ("override-generation-config", '{"repetition_penalty": 500}', "less than or equal to 100"),
        ("override-generation-config", '{"temprature": 1}', "'temprature': extra"),
    ],
)
def test_a_bad_value_is_one_line_with_the_setting_the_value_and_what_is_accepted(load, name, value, expected):
    line = refusal(load, f"--{name}={value}")
    assert f"{name} {value!r}" in line
    assert expected in line


def test_a_refusal_says_where_the_value_came_from(load):
    assert "(from --dtype)" in refusal(load, "--dtype", "x")
    assert "(from OCTAVO_DTYPE)" in refusal(load, OCTAVO_DTYPE="x")
    assert "(from OCTAVO_DTYPE in .env)" in refusal(load, dotenv="OCTAVO_DTYPE=x")


@pytest.mark.parametrize(
    ("flags", "dotenv", "port"), [((), "", 8000), ((), "OCTAVO_PORT=3", 3), (("--port=1",), "", 1)]
)
def test_the_port_that_kubernetes_injects_is_ignored_with_a_warning(read, flags, dotenv, port):
    loaded = read(*flags, dotenv=dotenv, OCTAVO_PORT="tcp://10.0.0.1:80")
    with capture_logs() as events:
        log_ignored_settings(loaded)
        log_ignored_settings(read(OCTAVO_PORT="80"))
    (event,) = events
    assert (event["event"], event["setting"], event["value"]) == ("setting_ignored", "OCTAVO_PORT", "tcp://10.0.0.1:80")
    assert event["using"] == loaded.settings.port == port


def test_a_chat_template_is_kept_exactly_whether_text_or_a_file(load):
    template = " {{ messages }}" + "x" * 5000 + "\n"
    Path("chat.jinja").write_text(template)
    assert load("--chat-template", template).chat_template == template
    assert load("--chat-template", "chat.jinja").chat_template == template


def test_sampling_defaults_hold_only_what_the_operator_gave(load):
    settings = load(OCTAVO_OVERRIDE_GENERATION_CONFIG='{"temperature": 0, "top_k": 5, "min_p": null}')
    assert settings.override_generation_config == {"temperature": 0, "top_k": 5}


def test_the_worker_gets_the_same_settings_whatever_its_environment(load):
    settings = load("--memory-limit=2g", "--paged-slab-blocks=typo", '--override-generation-config={"top_p": 0.5}')
    wire = msgspec.msgpack.encode(settings.to_wire())
    load(OCTAVO_THREADS="7", OCTAVO_OVERRIDE_GENERATION_CONFIG='{"top_k": 1}', dotenv="OCTAVO_MAX_MODEL_LEN=9")
    assert Settings.from_wire(msgspec.msgpack.decode(wire)) == settings


def test_the_help_tells_each_flags_meaning_and_default():
    parser = argparse.ArgumentParser()
    add_flags(parser)
    text = " ".join(parser.format_help().split())
    assert "--max-num-seqs VALUE The most sequences that run at once. Accepts a positive integer. Default: 64." in text


def test_the_docs_list_the_settings_as_declared():
    page = (Path(__file__).parents[2] / "docs/settings.md").read_text()
    assert page == with_current_table(page), "run `make settings-doc`"
