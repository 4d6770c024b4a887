"""Respells a command line that was written for vLLM. One that was written for Octavo passes unchanged."""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import takewhile
from typing import TypeVar

from config import vllm_flags
from config.errors import SettingError
from config.loading import SWITCHES, TRUTH_WORDS
from config.settings import Settings, flag
from config.vllm_config_file import read_config_file

Entry = TypeVar("Entry")

_OURS = {flag(name)[2:] for name in Settings.model_fields}
_SEVERAL = ("served-model-name", "api-key")
_LISTS = ("lora-modules", "allowed-media-domains")
_FALSE_WORDS = ("false", "no", "off", "0", "f", "n")


@dataclass
class _Flag:
    name: str  # without its dashes
    values: list[str] = field(default_factory=list)
    is_joined: bool = False  # to its first value, by an equals sign


def from_vllm(words: list[str]) -> tuple[list[str], list[tuple[str, str]]]:
    """The words for our own parser, and each flag that is not needed, with the reason."""
    loose, flags = _split(words[1:])
    listed: list[_Flag] = []  # in a file
    config = next((each for each in flags if each.name == "config"), None)
    if config and words[0] != "ray":  # which has a --config of its own
        flags.remove(config)
        loose += config.values[1:]
        given = {each.name for each in flags} | ({"model"} if loose else set())
        lines = read_config_file("".join(config.values[:1]))
        listed = [_as_flag(name, value) for name, value in lines.items() if name not in (*given, "config")]
        flags = listed + flags
    several = [each for each in flags if each.name in _SEVERAL]
    has_model = any(each.name == "model" for each in flags) or bool(loose)
    has_model |= any(len(each.values) > _arity(each) for each in flags if each not in several)
    ours, unneeded = [words[0], *loose], list[tuple[str, str]]()
    for each in flags:
        # Two words after --served-model-name, and no other model, have always been a name and the MODEL.
        is_list = has_model or each in listed or (each.name != "api-key" and len(each.values) > 2)
        takes_all = each in several and is_list
        count = len(each.values) if takes_all else _arity(each)
        ours += [*_respelled(replace(each, values=each.values[:count]), unneeded), *each.values[count:]]
    return ours, unneeded


def _split(words: list[str]) -> tuple[list[str], list[_Flag]]:
    """The words before the first flag, and each flag with the words that follow it."""
    loose, flags = list[str](), list[_Flag]()
    for word in words:
        name, equals, value = word.partition("=")
        if name.startswith("--") and " " not in name:
            flags.append(_Flag(name[2:].replace("_", "-"), [value] * bool(equals), bool(equals)))
        elif name in vllm_flags.SHORT or name.startswith("-cc."):
            flags.append(_Flag(vllm_flags.SHORT[name.partition(".")[0]], [value] * bool(equals), bool(equals)))
        elif re.fullmatch(r"-O[0-3]?", name):
            flags.append(_Flag("optimization-level", [name[2:] or value] * bool(name[2:] or equals)))
        else:
            (flags[-1].values if flags else loose).append(word)
    return loose, flags


def _arity(given: _Flag) -> int:
    if given.name in _LISTS and not given.is_joined:  # a MODEL may follow, which no item looks like
        fits = "=|^{" if given.name == "lora-modules" else r"^(localhost|[^/]*[.:][^/]*(?<!\.gguf))$"
        return 1 + len(list(takewhile(re.compile(fits).search, given.values[1:])))
    if given.is_joined or (given.name in _OURS and f"--{given.name}" not in SWITCHES):
        return 1
    is_switch = _is_switch(given.name) or given.name in ("json", "join")
    has_value = "".join(given.values[:1]).lower() in TRUTH_WORDS
    return int(has_value or not is_switch)


def _respelled(given: _Flag, unneeded: list[tuple[str, str]]) -> list[str]:
    name, value = vllm_flags.RENAMED.get(given.name, given.name), "".join(given.values[:1])
    if name in ("speculative-config", "spec-method"):
        return list(_speculation(given.name, json.dumps({"method": value}) if name == "spec-method" else value))
    if name == "quantization" and any(fnmatchcase(value, each) for each in vllm_flags.CHECKPOINT_FORMATS.split()):
        reason = (
            "a checkpoint's format is read from its files, and weights in floats are quantized only by int8 or int4"
        )
        unneeded.append((f"--quantization {value}", reason))
        return []
    if name in _LISTS and given.values:
        return [f"--{name}={_adapter(each)}" for each in given.values]
    if name in _SEVERAL and len(given.values) > 1:
        if name == "api-key":
            return [f"--api-key={key}" for key in given.values]
        return [f"--{name}={value}", f"--extra-model-names={json.dumps(given.values[1:])}"]
    stem = name.removeprefix("no-") if _is_switch(name) else name.partition(".")[0]
    if name.removeprefix("no-") not in _OURS and not any(
        each.startswith(name) for each in _OURS
    ):  # argparse takes a start
        if neutral := _look_up(stem, vllm_flags.NEUTRAL):
            if value not in neutral[0]:
                raise SettingError(f"Octavo cannot honour vLLM's --{name} {value[:40]}: {neutral[2]}.")
            unneeded.append((f"--{name} {value}", neutral[1]))
            return []
        if advice := _look_up(stem, vllm_flags.REFUSED):
            if not name.startswith("no-"):
                raise SettingError(f"Octavo cannot honour vLLM's --{name}: {advice}.")
            unneeded.append((f"--{name}", "that is the default"))
            return []
        if why := _look_up(stem, vllm_flags.NOT_NEEDED):
            unneeded.append((f"--{name}", why))
            return []
    if name == "log-level" and value.isupper():
        return [f"--{name}={value.lower()}"]
    return [f"--{name}={value}"] if given.is_joined else [f"--{name}", *given.values]


def _adapter(text: str) -> str:
    """vLLM also takes one as a JSON object."""
    with contextlib.suppress(ValueError, LookupError, TypeError):
        return "{name}={path}".format_map(json.loads(text))
    return text


def _speculation(name: str, text: str) -> Iterator[str]:
    try:
        config = dict(json.loads(text))
    except (ValueError, TypeError):
        raise SettingError(f"--{name} must be a JSON object.") from None
    method = str(config.get("method") or "draft_model")
    if method.startswith("ngram") or method.endswith("mtp"):
        yield f"--speculative={'mtp' if method.endswith('mtp') else 'ngram'}"
    elif method != "draft_model":
        raise SettingError(
            f"Octavo cannot honour the method {method[:40]!r} of vLLM's --{name}: use --speculative auto."
        )
    elif "model" in config:
        yield f"--speculative={config['model']}"
    if "num_speculative_tokens" in config:
        yield f"--speculative-tokens={config['num_speculative_tokens']}"


def _as_flag(name: str, value: str | list[str]) -> _Flag:
    """The flag for a line of the config file."""
    if isinstance(value, str):
        if not (_is_switch(name) and value and value.lower() in TRUTH_WORDS):
            return _Flag(name, [value], is_joined=True)
        if value.lower() not in _FALSE_WORDS:
            return _Flag(name)
        return _Flag(name.removeprefix("no-") if name.startswith("no-") else f"no-{name}")
    if name in _SEVERAL:
        return _Flag(name, value, is_joined=True)
    return _Flag(name, [json.dumps([_adapter(each) for each in value])], is_joined=True)


def _is_switch(name: str) -> bool:
    """Whether it is a flag without a value, of ours or of vLLM's."""
    name = name.removeprefix("no-")
    return f"--{name}" in SWITCHES or name in vllm_flags.WITHOUT_VALUE.split()


def _look_up(name: str, table: dict[str, Entry]) -> Entry | None:
    return next((entry for names, entry in table.items() if name in names.split()), None)
