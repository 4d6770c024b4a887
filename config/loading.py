"""Takes each setting from the first of its flag, its variable and `.env` that is not empty.

A command calls `add_flags(parser)`, then `load_settings(args)`, or `read_settings(args)` to learn the sources too.
Both raise `SettingError`, which means exit status 2.
"""

import argparse
import difflib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from config import values
from config.env_file import read_env_file
from config.errors import SettingError
from config.settings import PREFIX, Settings, accepted, flag, variable
from config.text_file import read_text

_NAMES = {variable(name): name for name in Settings.model_fields}
SWITCHES = {flag(name) for name, field in Settings.model_fields.items() if field.annotation is bool}
# Their flags may be repeated.
_LISTS = ("api_key", "allowed_origins", "allowed_hosts", "allowed_media_domains", "lora_modules")
TRUTH_WORDS = {"", "true", "false", "yes", "no", "on", "off", "1", "0", "t", "f", "y", "n"}
_KEY_COMMENT = re.compile(r"(?:^|\s)#.*")
# Kubernetes gives every pod these for each Service named "octavo" or "octavo-something".
_LINK = re.compile(rf"{PREFIX}(?:\w+_)?(?:SERVICE_HOST|SERVICE_PORT(?:_\w+)?|PORT_\d+_(?:TCP|UDP|SCTP)(?:_[A-Z]+)?)")
_LINK_ADDRESS = ("tcp://", "udp://", "sctp://")


@dataclass(frozen=True)
class Loaded:
    settings: Settings
    sources: dict[str, str]  # of each setting that was given
    unknown: list[tuple[str, str]]  # variables that are no setting, each with its place
    skipped_lines: list[int]  # of .env
    injected_port: str | None


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model_argument", nargs="?", metavar="MODEL", help="The same as --model.")
    group = parser.add_argument_group(
        "settings", "Each is also a variable and a line in .env: --max-model-len is OCTAVO_MAX_MODEL_LEN."
    )
    for name, field in Settings.model_fields.items():
        default = f" Default: {field.default}." if field.default else ""
        bare = " The flag alone means true." if flag(name) in SWITCHES else ""
        text = f"{field.description} Accepts {accepted(name)}.{default}{bare}".replace("`", "")
        action = "append" if name in _LISTS else "store"
        group.add_argument(flag(name), action=action, metavar="VALUE", help=text)


def spell_out_switches(words: Sequence[str]) -> list[str]:
    """Gives `--switch` and `--no-switch` their values, since argparse would take a MODEL that follows for one."""
    spelled = []
    for word, following in zip(words, [*words[1:], "--"], strict=False):
        if word in SWITCHES and following.lower() not in TRUTH_WORDS:
            word += "=true"
        elif word.startswith("--no-") and f"--{word[5:]}" in SWITCHES:
            word = f"--{word[5:]}=false"
        spelled.append(word)
    return spelled


def refuse_loose_keys(words: Sequence[str]) -> None:
    """vLLM takes `--api-key ONE TWO`. Here the second would be the MODEL, and so be logged and sent to the hub."""
    for word, after_next in zip(words, words[2:], strict=False):
        if word == "--api-key" and not (after_next.startswith("-") or "/" in after_next or os.path.isdir(after_next)):
            raise SettingError("--api-key takes one word. Put commas between keys, and MODEL before --api-key.")


def load_settings(args: argparse.Namespace) -> Settings:
    return read_settings(args).settings


def read_settings(args: argparse.Namespace) -> Loaded:
    flags = _given(vars(args) | {name: ",".join(filter(str.strip, vars(args).get(name) or ())) for name in _LISTS})
    sources = {name: flag(name) for name in flags}
    if args.model_argument:
        if flags.setdefault("model", args.model_argument) != args.model_argument:
            raise SettingError(f"The model is given twice: {args.model_argument!r} and --model {flags['model']!r}.")
        sources["model"] = "the MODEL argument"

    # Sorted so that a name in capitals has the last word.
    environment = {name.upper(): text for name, text in sorted(os.environ.items(), reverse=True)}
    injected_port = environment.get(variable("port"))
    if not (injected_port and injected_port.strip().startswith(_LINK_ADDRESS)):
        injected_port = None
    environment = {name: text for name, text in environment.items() if _is_ours(name, text)}
    env_file = read_env_file(Path(".env"))
    given = flags
    for variables, suffix in (environment, ""), (env_file.variables, " in .env"):
        found = _given({_NAMES[name]: text for name, text in variables.items() if name in _NAMES})
        given, sources = found | given, {name: variable(name) + suffix for name in found} | sources

    settings = validated(given, sources)
    if settings.api_key_file is not None:
        keys = _with_key_file(settings.api_key, settings.api_key_file, sources["api_key_file"])
        settings = settings.model_copy(update={"api_key": keys})
        sources["api_key"] = " and ".join(filter(None, [sources.get("api_key"), "the key file"]))
    places = ("the environment", environment), (".env", env_file.variables)
    unknown = [(name, place) for place, variables in places for name in sorted(variables) if name not in _NAMES]
    if not settings.api_key:
        _refuse_misspelt_keys(unknown)
    return Loaded(settings, sources, unknown, env_file.skipped_lines, injected_port)


def nearest_variable(unknown: str) -> str | None:
    """The setting that a misspelt variable may mean. The prefix is left out, since it makes all names look alike."""
    typed, names = unknown.removeprefix(PREFIX).lower(), list(Settings.model_fields)
    close = difflib.get_close_matches(typed, names, 1) or [name for name in names if typed in name.split("_")]
    return variable(close[0]) if close else None


def _refuse_misspelt_keys(unknown: list[tuple[str, str]]) -> None:
    """Passing over `OCTAVO_API_KEYS` would start a server that is open to all."""
    for name, place in unknown:
        if (nearest := nearest_variable(name)) in (variable("api_key"), variable("api_key_file")):
            raise SettingError(
                f"{name} in {place} is not a setting, and the server would start without a key. "
                f"Rename it to {nearest}, or remove it."
            )


def _is_ours(name: str, text: str) -> bool:
    injected = _LINK.fullmatch(name) or (name.endswith("_PORT") and text.strip().startswith(_LINK_ADDRESS))
    return name.startswith(PREFIX) and not injected


def _given(source: Mapping[str, str | None]) -> dict[str, str]:
    texts = {name: text for name in Settings.model_fields if (text := source.get(name)) and text.strip()}
    # White space at the ends of a template is part of every prompt.
    return {name: text if name == "chat_template" else text.strip() for name, text in texts.items()}


def validated(given: dict[str, Any], sources: dict[str, str]) -> Settings:
    try:
        settings = Settings.model_validate(given)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        shown = "" if name == "api_key" else f" {given[name]!r}"
        raise SettingError(
            f"Invalid {flag(name)[2:]}{shown} (from {sources[name]}){_reason(error)}. Accepted: {accepted(name)}."
        ) from None
    if settings.disk_cache_budget and not settings.data_dir:
        where = f"{given['disk_cache_budget']!r} (from {sources['disk_cache_budget']})"
        raise SettingError(
            f"Invalid disk-cache-budget {where}: it needs a folder. Set --data-dir. Accepted without: 0."
        )
    if settings.trust_remote_code and settings.ignore_remote_code:
        source = sources.get("ignore_remote_code") or sources["trust_remote_code"]
        raise SettingError(
            f"Invalid ignore-remote-code beside trust-remote-code (from {source}): a model's own code is either run "
            "or ignored. Accepted: only one of them true."
        )
    return settings


def _with_key_file(keys: tuple[str, ...], path: str, source: str) -> tuple[str, ...]:
    try:
        return values.keys(keys + values.keys(_KEY_COMMENT.sub("", read_text(Path(os.path.expanduser(path))))))
    except ValueError as error:
        raise SettingError(
            f"Invalid api-key-file {path!r} (from {source}): {error}. Accepted: {accepted('api_key_file')}."
        ) from None


def _reason(error: ValidationError) -> str:
    """What the list of accepted values would not tell: a parser's own remark, or the key at fault in an object."""
    problem = error.errors()[0]
    if problem["type"] == "value_error":
        remark = str(problem["ctx"]["error"])
        return f": {remark}" if remark else ""
    name, *keys = problem["loc"]
    if name == "override_generation_config" and keys:
        return f": {keys[0]!r}: {problem['msg'].lower()}"
    return ""
