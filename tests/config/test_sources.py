"""Settings as operators type them: .env files, keys, origins, switches and misspelt names."""

import argparse
import json
from pathlib import Path

import pytest
from structlog.testing import capture_logs

from config.errors import SettingError
from config.report import log_changed_settings, log_ignored_settings
from config.settings import Settings
from server.commands.dispatch import _parser
from server.commands.local_server import aim_at_server

CLEAN = "OCTAVO_PORT=9000\nOCTAVO_API_KEY=s3cr$et#1\nOCTAVO_SERVED_MODEL_NAME=café 中\n"


def events_of(log, loaded):
    with capture_logs() as events:
        log(loaded)
    return events


def refusal(load, *flags, **sources):
    with pytest.raises(SettingError) as caught:
        load(*flags, **sources)
    assert "s3cr" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    "dotenv",
    [
        *(CLEAN.replace("\n", "\r\n").encode(encoding) for encoding in ("utf-8", "utf-8-sig")),
        CLEAN.replace("\n", "\r"),
        CLEAN.lower().rstrip(),
        CLEAN.replace("OCTAVO", "export OCTAVO"),
        CLEAN.replace("=", '="').replace("\n", '" # note\n'),
        CLEAN.replace("=", " = '").replace("\n", "'\n\n\t"),
        CLEAN.replace("\n", "  # don't\n# OCTAVO_PORT=1\n"),
        'THEIRS="one\n\n# two\nthree"\nMY_OCTAVO_API_KEY=x\nURL=${OCTAVO_HOST}\n' + CLEAN,
        "P=9000\n" + CLEAN.replace("9000", "${P}"),
    ],
)
def test_a_dotenv_reads_the_same_however_it_was_saved(read, dotenv):
    loaded = read(dotenv=dotenv)
    assert loaded.settings == Settings(port=9000, api_key=["s3cr$et#1"], served_model_name="café 中")
    assert events_of(log_ignored_settings, loaded) == []


@pytest.mark.parametrize(
    "line",
    [
        'OCTAVO_API_KEY="s3cret',
        "OCTAVO_API_KEY: s3cret",
        "OCTAVO_API_KEY:s3cret",
        "OCTAVO_API_KEYs3cret",
        "set OCTAVO_API_KEY=s3cret",
        "$env:OCTAVO_API_KEY=s3cret",
        "\ufeffOCTAVO_API_KEY=s3cret",
        "THEIRS=1OCTAVO_API_KEY=s3cret",
        "OCTAVO_API_KEY=${s3cret}",
        "OCTAVO_API_KEY_FILE=${NOT_SET_ANYWHERE}",
        'THEIRS="open\nOCTAVO_API_KEY="s3cret"',
    ],
)
def test_a_line_of_ours_that_cannot_be_read_is_named_but_not_quoted(load, line):
    assert "line 3 of .env" in refusal(load, dotenv=f"A=1\n\n{line}\n")


@pytest.mark.parametrize(
    "dotenv",
    [
        'OCTAVO_API_KEY=\nOCTAVO_API_KEY="s3cret',
        'THEIRS="open\nOCTAVO_API_KEY=s3cret\nOTHER=closed"',
        "'open\nOCTAVO_API_KEY=s3cret\nOTHER='x'",
        "OCTAVO_API_KEY=\n'open\nOCTAVO_API_KEY=s3cret\nOTHER='x'",
    ],
)
def test_another_line_cannot_hide_that_the_key_was_not_read(load, dotenv):
    assert "Cannot read line" in refusal(load, dotenv=dotenv)


@pytest.mark.parametrize("quote", ["'", '"'])
def test_a_quoted_value_may_span_lines(read, quote):
    loaded = read(dotenv="OCTAVO_CHAT_TEMPLATE='{{ a }}\n  b c\n'\nOCTAVO_API_KEY='one\ntwo'".replace("'", quote))
    assert (loaded.settings.chat_template, loaded.settings.api_key) == ("{{ a }}\n  b c\n", ("one", "two"))
    assert loaded.skipped_lines == []


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_a_file_that_is_not_utf8_stops_the_start_with_the_fix(load, encoding):
    comment = "# café\n" if encoding == "cp1252" else ""
    Path("keys").write_bytes(f"{comment}s3cret\n".encode(encoding))
    assert "save the file as UTF-8" in refusal(load, "--api-key-file=keys")
    assert "save the file as UTF-8" in refusal(load, dotenv=f"{comment}OCTAVO_API_KEY=s3cret\n".encode(encoding))


def test_another_programs_odd_line_only_warns(read):
    loaded = read(dotenv="# x\nsource their s3cret\nOCTAVO_API_KEY='a${b}'")
    (event,) = events_of(log_ignored_settings, loaded)
    assert (event["event"], event["line"], loaded.settings.api_key) == ("env_line_ignored", 2, ("a${b}",))
    assert "s3cret" not in str(event)


@pytest.mark.parametrize(("first", "second"), [("utf-8", "utf-16"), ("utf-16", "utf-8")])
def test_lines_appended_in_another_encoding_are_never_lost_silently(load, first, second):
    assert "UTF-8" in refusal(load, dotenv="A=1\n".encode(first) + "OCTAVO_API_KEY=s3cret\n".encode(second))


def test_a_folder_named_dotenv_is_no_settings_file(load):
    Path(".env").mkdir()
    assert load() == Settings()


def test_an_unknown_variable_warns_with_the_nearest_name_and_without_its_value(read):
    loaded = read("--api-key=k", OCTAVO_APIKEY="s3cret", OCTAVO_ZZZ="s3cret", dotenv="octavo_max_model_length=s3cret")
    events = events_of(log_ignored_settings, loaded)
    assert [(event["setting"], event["source"], event["nearest"]) for event in events] == [
        ("OCTAVO_APIKEY", "the environment", "OCTAVO_API_KEY"),
        ("OCTAVO_ZZZ", "the environment", None),
        ("OCTAVO_MAX_MODEL_LENGTH", ".env", "OCTAVO_MAX_MODEL_LEN"),
    ]
    assert "s3cret" not in str(events)


def test_what_kubernetes_injects_is_not_a_misspelling(read):
    links = ["SERVICE_HOST", "SERVICE_PORT", "SERVICE_PORT_HTTP_ALT", "PORT_8000_TCP", "PORT_53_UDP_ADDR"]
    variables = {f"OCTAVO_{service}{link}": "1" for service in ("", "CPU_2_") for link in links}
    loaded = read(**variables, OCTAVO_CPU_2_PORT="tcp://10.0.0.1:80", OCTAVO_HTTP_PORT="80")
    assert loaded.unknown == [("OCTAVO_HTTP_PORT", "the environment")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_the_key_file_adds_its_keys_in_order_and_once(load, encoding):
    Path("keys").write_bytes("# teams\r\nc, a\r\n\r\nd#1 # Dana\r\n".encode(encoding))
    assert load("--api-key", "b,a", "--api-key=e", OCTAVO_API_KEY_FILE="keys").api_key == ("b", "a", "e", "c", "d#1")


@pytest.mark.parametrize("text", [",", " , ,", "[]", "s3cret s3cret", '"s3cret"', "s3crét", "[s3cret]"])
def test_keys_that_could_never_be_sent_stop_the_start(load, text):
    assert "Invalid api-key (from OCTAVO_API_KEY)" in refusal(load, OCTAVO_API_KEY=text)
    Path("keys").write_text(text)
    assert "Invalid api-key-file 'keys'" in refusal(load, "--api-key-file=keys")


def test_a_missing_or_empty_key_file_never_leaves_the_server_open(load):
    assert "no such file" in refusal(load, "--api-key-file=keys")
    assert "directory" in refusal(load, "--api-key-file=.")
    Path("keys").write_text("\n")
    assert "holds no key" in refusal(load, "--api-key-file=keys", "--api-key=s3cret")


def test_start_up_logs_each_change_with_its_source_and_no_key_anywhere(read):
    Path("keys").write_text("s3cret-2")
    dotenv = "OCTAVO_API_KEY=s3cret\nOCTAVO_PORT=1\nOCTAVO_HOST=127.0.0.1\nOCTAVO_CHAT_TEMPLATE={{x}}" + "y" * 995
    loaded = read("a/b", "--api-key-file=keys", OCTAVO_PORT="2", dotenv=dotenv)
    events = events_of(log_changed_settings, loaded)
    assert [(event["setting"], event["value"], event["source"]) for event in events] == [
        ("model", "a/b", "the MODEL argument"),
        ("port", 2, "OCTAVO_PORT"),
        ("api-key", "2 hidden keys", "OCTAVO_API_KEY in .env and the key file"),
        ("api-key-file", "keys", "--api-key-file"),
        ("chat-template", "{{x}}" + "y" * 55 + "... (1000 characters)", "OCTAVO_CHAT_TEMPLATE in .env"),
    ]
    assert "s3cret" not in f"{events} {loaded!r} {loaded.settings} {loaded.settings.to_wire()}"


@pytest.mark.parametrize("words", [["a/b", "--api-key", "x", "s3cret"], ["--apikey=s3cret"], ["--api=s3cret"]])
def test_a_mistyped_command_does_not_echo_a_key(capsys, words):
    with pytest.raises(SystemExit):
        _parser().parse_args(["serve", *words])
    assert "s3cret" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--trust-remote-code a/b", True),
        ("a/b --trust-remote-code", True),
        ("--trust-remote-code --public-metrics a/b", True),
        ("--trust-remote-code False a/b", False),
        ("--trust-remote-code=0 a/b", False),
        ("--no-trust-remote-code a/b", False),
    ],
)
def test_a_switch_works_bare_and_leaves_the_model_argument_alone(load, words, expected):
    settings = load(*words.split(), OCTAVO_TRUST_REMOTE_CODE=str(not expected))
    assert (settings.model, settings.trust_remote_code) == ("a/b", expected)


def test_origins_are_spelled_as_browsers_send_them(load):
    typed = ["HTTPS://App.Example:443/", "http://[::1]:3000", "https://app.example", "https://bücher.example", "*"]
    expected = ("https://app.example", "http://[::1]:3000", "https://xn--bcher-kva.example", "*")
    assert load(OCTAVO_ALLOWED_ORIGINS=", ".join(typed)).allowed_origins == expected
    assert load("--allowed-origins", json.dumps(typed)).allowed_origins == expected


@pytest.mark.parametrize("origin", ["localhost:3000", "http://a/page", "https://*.example", "http://a:99999", "null"])
def test_what_no_browser_could_send_as_an_origin_is_refused(load, origin):
    assert "is not scheme://host" in refusal(load, OCTAVO_ALLOWED_ORIGINS=origin)


@pytest.mark.parametrize(
    ("url", "given", "sent"),
    [
        (None, None, "first"),
        ("localhost:9000/v1/", None, "first"),
        (None, "mine", "mine"),
        ("http://127.0.0.1:9001", None, None),
        ("http://127.0.0.1:9000@elsewhere.invalid", None, None),
    ],
)
def test_chat_and_bench_use_the_local_key_only_for_the_local_server(load, url, given, sent):
    load(dotenv="OCTAVO_API_KEY=first,second\nOCTAVO_PORT=9000\nOCTAVO_HOST=0.0.0.0")
    aim_at_server(args := argparse.Namespace(url=url, port=None, api_key=given))
    assert (args.url, args.api_key) == (url or "http://127.0.0.1:9000", sent)


@pytest.mark.parametrize("name", ["OCTAVO_API_KEYS", "OCTAVO_APIKEY", "OCTAVO_KEY", "OCTAVO_API_KEYFILE"])
def test_a_misspelt_key_never_leaves_the_server_open(load, name):
    with pytest.raises(SettingError, match=f"{name} in the environment is not a setting") as caught:
        load(**{name: "hush"})
    assert "hush" not in str(caught.value)
    assert load("--api-key", "k", **{name: "hush"}).api_key == ("k",)
