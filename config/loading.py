"""Takes each setting from the first of its flag, its variable and `.env` that is not empty.

A command calls `config.flags.add_flags(parser)`, then `load_settings(args)`, or `read_settings(args)` to learn the
sources too. Both raise `SettingError`, which means exit status 2.
"""

import argparse
import difflib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError
from pydantic_settings import BaseSettings, DotEnvSettingsSource, EnvSettingsSource, SettingsConfigDict

from config import values
from config.env_file import ENV_FILE, EnvFile, check_env_file
from config.errors import SettingError
from config.flags import flag_values
from config.settings import PREFIX, SETTING_OF_VARIABLE, Settings, accepted, dashed, flag, variable
from config.text_file import ENCODING, read_text

_KEY_COMMENT = re.compile(r"(?:^|\s)#.*")
# Kubernetes gives every pod these for each Service named "octavo" or "octavo-something".
_SERVICE_VARIABLE = re.compile(
    rf"{PREFIX}(?:\w+_)?(?:SERVICE_HOST|SERVICE_PORT(?:_\w+)?|PORT_\d+_(?:TCP|UDP|SCTP)(?:_[A-Z]+)?)"
)
_SERVICE_SCHEMES = ("tcp://", "udp://", "sctp://")


class _FromVariables(Settings, BaseSettings):
    """Tells pydantic-settings' sources where the settings are. Each source is asked by itself, so it can be named."""

    model_config = SettingsConfigDict(
        env_prefix=PREFIX,
        env_ignore_empty=True,
        env_file=ENV_FILE,
        env_file_encoding=ENCODING,
        dotenv_filtering="only_existing",
        enable_decoding=False,  # `config.values` parses lists and JSON, for flags and variables alike
        defer_build=True,  # `Settings` does the validating
    )


class UnknownVariable(NamedTuple):
    """An OCTAVO_* variable that is no setting."""

    name: str
    place: str


@dataclass(frozen=True)
class LoadedSettings:
    """The settings, with where they came from and what was passed over."""

    settings: Settings
    sources: dict[str, str]  # of each setting that was given
    unknown: list[UnknownVariable]
    skipped_lines: list[int]  # of .env
    injected_port: str | None  # the address that Kubernetes put into OCTAVO_PORT


def load_settings(args: argparse.Namespace) -> Settings:
    """Returns the settings that the parsed flags, the environment and `.env` give."""
    return read_settings(args).settings


def read_settings(args: argparse.Namespace) -> LoadedSettings:
    """Returns the settings that the parsed flags, the environment and `.env` give, with the source of each."""
    env_file = check_env_file()
    from_env_file = _not_empty(env_file.with_safe_keys(DotEnvSettingsSource(_FromVariables)()))
    from_environment = _not_empty(EnvSettingsSource(_FromVariables)())
    from_flags = _not_empty(flag_values(args))
    injected_port = None
    if _is_service_address(from_environment.get("port", "")):
        injected_port = from_environment.pop("port")

    given = from_env_file | from_environment | from_flags
    sources = {name: f"{variable(name)} in {ENV_FILE}" for name in from_env_file}
    sources |= {name: variable(name) for name in from_environment}
    sources |= {name: flag(name) for name in from_flags}
    if args.model_argument:
        if from_flags.get("model") not in (None, args.model_argument):
            # The argument is not quoted, since it may be a stray key.
            raise SettingError(f"The model is given twice: as the MODEL argument, and as --model {given['model']!r}.")
        given["model"] = args.model_argument
        sources["model"] = "the MODEL argument"

    settings = validated(given, sources)
    if settings.api_key_file is not None:
        keys = _with_key_file(settings.api_key, settings.api_key_file, sources["api_key_file"])
        settings = settings.model_copy(update={"api_key": keys})
        sources["api_key"] = f"{sources['api_key']} and the key file" if "api_key" in sources else "the key file"
    unknown = _unknown_variables(env_file)
    if not settings.api_key:
        _refuse_misspelt_keys(unknown)
    return LoadedSettings(settings, sources, unknown, env_file.skipped_lines, injected_port)


def validated(given: dict[str, Any], sources: dict[str, str]) -> Settings:
    """Makes settings of the given values. Raises a SettingError that names a bad one and its source."""
    try:
        settings = Settings.model_validate(given)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        shown = "" if name == "api_key" else f" {given[name]!r}"
        raise SettingError(
            f"Invalid {dashed(name)}{shown} (from {sources[name]}){_reason(error)}. Accepted: {accepted(name)}."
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
    if settings.pipeline_layers and len(settings.pipeline_layers) != settings.stage_count:
        raise SettingError(
            f"Invalid pipeline-layers {given['pipeline_layers']!r} (from {sources['pipeline_layers']}): there are "
            f"{settings.stage_count} stages. Accepted: a number of layers for each."
        )
    return settings


def nearest_variable(unknown: str) -> str | None:
    """The setting that a misspelt variable may mean. The prefix is left out, since it makes all names look alike."""
    typed = unknown.removeprefix(PREFIX).lower()
    close = difflib.get_close_matches(typed, Settings.model_fields, 1)
    if not close:
        close = [name for name in Settings.model_fields if typed in name.split("_")]
    return variable(close[0]) if close else None


def _not_empty(texts: dict[str, str]) -> dict[str, str]:
    """Drops blank values, and trims the others. A template keeps its white space, which is part of every prompt."""
    return {name: text if name == "chat_template" else text.strip() for name, text in texts.items() if text.strip()}


def _with_key_file(keys: tuple[str, ...], path: str, source: str) -> tuple[str, ...]:
    """Returns `keys`, and after them those in the key file."""
    try:
        text = read_text(Path(os.path.expanduser(path)))
        return values.keys(keys + values.keys(_KEY_COMMENT.sub("", text)))
    except ValueError as error:
        raise SettingError(
            f"Invalid api-key-file {path!r} (from {source}): {error}. Accepted: {accepted('api_key_file')}."
        ) from None


def _unknown_variables(env_file: EnvFile) -> list[UnknownVariable]:
    environment = {name.upper() for name, text in os.environ.items() if not _is_from_kubernetes(name.upper(), text)}
    return [
        UnknownVariable(name, place)
        for place, names in (("the environment", environment), (str(ENV_FILE), set(env_file.variables)))
        for name in sorted(names)
        if name.startswith(PREFIX) and name not in SETTING_OF_VARIABLE
    ]


def _refuse_misspelt_keys(unknown: list[UnknownVariable]) -> None:
    """Raises SettingError for a name such as `OCTAVO_API_KEYS`, since passing over it would leave the server open."""
    for each in unknown:
        nearest = nearest_variable(each.name)
        if nearest in (variable("api_key"), variable("api_key_file")):
            raise SettingError(
                f"{each.name} in {each.place} is not a setting, and the server would start without a key. "
                f"Rename it to {nearest}, or remove it."
            )


def _is_from_kubernetes(name: str, text: str) -> bool:
    if _SERVICE_VARIABLE.fullmatch(name):
        return True
    return name.endswith("_PORT") and _is_service_address(text)


def _is_service_address(text: str) -> bool:
    return text.strip().startswith(_SERVICE_SCHEMES)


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
