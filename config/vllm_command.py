"""Respells a command line that was written for vLLM. One that was written for Octavo passes unchanged."""

import contextlib
import json
import re
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import takewhile
from typing import NamedTuple, TypeVar

from config import vllm_flags
from config.errors import SettingError
from config.flags import FALSE_WORDS, SWITCHES, TRUE_WORDS, is_switch_value
from config.settings import Settings, dashed
from config.vllm_config_file import read_config_file

Entry = TypeVar("Entry")

_SETTINGS = {dashed(name) for name in Settings.model_fields}
# As in vLLM, these take every word up to the next flag.
_LIST_FLAGS = ("served-model-name", "api-key", "lora-modules", "allowed-media-domains")
_COMMAND_SWITCHES = ("json", "join", "help", "")  # the last is the `--` that ends the flags
_OPTIMIZATION_LEVEL = re.compile(r"-O([0-3]?)")


class UnneededFlag(NamedTuple):
    """One of vLLM's flags that is accepted and has no effect."""

    flag: str  # with its value only where that is no secret
    reason: str


class RespelledCommand(NamedTuple):
    """A command line as Octavo's parser takes it, and the flags that were left out."""

    words: list[str]
    unneeded: list[UnneededFlag]


@dataclass(frozen=True)
class _Flag:
    """A flag on the command line, or a line of the config file."""

    name: str  # without its dashes
    values: list[str] = field(default_factory=list)
    is_joined: bool = False  # to its value, by an equals sign, so that no other word can be mistaken for one
    after: list[str] = field(default_factory=list)  # the words up to the next flag that are not its own

    @property
    def value(self) -> str:
        return self.values[0] if self.values else ""


def from_vllm(words: list[str]) -> RespelledCommand:
    """Respells a command line, whose first word is the command. Raises SettingError for what cannot be honoured."""
    command, *arguments = words
    leading, flags = _split(arguments)
    positional = leading + [word for each in flags for word in each.after]
    has_model_argument = any(not word.startswith("-") for word in positional)
    if command != "ray":  # which has a --config of its own
        flags = _flags_from_config_file(flags, has_model_argument) + flags
    if not has_model_argument and not any(each.name in ("model", "models") for each in flags):
        for each in flags:
            _refuse_model_in_list(command, each)

    respelled = RespelledCommand([command, *leading], [])
    for each in flags:
        if unneeded := _why_unneeded(each):
            respelled.unneeded.append(unneeded)
        elif each.name != "config" or command == "ray":
            respelled.words.extend(_respelled(each))
        respelled.words.extend(each.after)
    return respelled


def _split(words: list[str]) -> tuple[list[str], list[_Flag]]:
    """Returns the words before the first flag, and the flags."""
    leading: list[str] = []
    groups: list[tuple[_Flag, list[str]]] = []
    following = leading
    for word in words:
        if flag := _parse_flag(word):
            following = []
            groups.append((flag, following))
        else:
            following.append(word)
    return leading, [_with_words(flag, following) for flag, following in groups]


def _parse_flag(word: str) -> _Flag | None:
    """The flag that one word is, with any value that is joined to it. None for any other word."""
    spelling, equals, value = word.partition("=")
    if spelling.startswith("--") and " " not in spelling:
        name = spelling.removeprefix("--").replace("_", "-")
    elif spelling in vllm_flags.SHORT or spelling.startswith("-cc."):
        name = vllm_flags.SHORT[spelling.partition(".")[0]]
    elif level := _OPTIMIZATION_LEVEL.fullmatch(spelling):
        name = "optimization-level"
        if level[1]:
            return _Flag(name, [level[1]], is_joined=True)
    else:
        return None
    return _Flag(name, [value], is_joined=True) if equals else _Flag(name)


def _with_words(flag: _Flag, following: list[str]) -> _Flag:
    """Gives a flag those of the following words that are its values."""
    if flag.is_joined or flag.name in _COMMAND_SWITCHES or not following:
        count = 0
    elif flag.name in _LIST_FLAGS:
        count = 1 + len(list(takewhile(lambda word: not word.startswith("-"), following[1:])))
    elif _is_switch(flag.name):
        count = 1 if is_switch_value(following[0]) else 0
    else:
        count = 1
    return _Flag(flag.name, flag.values + following[:count], flag.is_joined, after=following[count:])


def _refuse_model_in_list(command: str, flag: _Flag) -> None:
    """Raises SettingError if the last word of a list may be meant as the MODEL, on a line that names none."""
    if flag.is_joined or len(flag.values) < 2:
        return
    *items, last = flag.values
    if flag.name == "lora-modules" and "=" in _adapter(last):
        return
    if flag.name == "api-key":  # any of its words may be a key
        items, last = ["KEY"], "MODEL"
        as_list = "--api-key KEY1,KEY2"
    elif flag.name == "served-model-name":
        as_list = f"--served-model-name {flag.value} --extra-model-names {','.join(flag.values[1:])}"
    elif flag.name == "lora-modules":
        as_list = f"--lora-modules {' '.join(items)} NAME={last}"
    else:
        as_list = f"--{flag.name} {','.join(flag.values)}"
    raise SettingError(
        f"The last word after --{flag.name} may be one of its values or the model. If it is the model, put it first: "
        f"`octavo {command} {last} --{flag.name} {' '.join(items)}`. If not, write `{as_list}`."
    )


def _flags_from_config_file(flags: list[_Flag], has_model_argument: bool) -> list[_Flag]:
    """The lines of each file that --config names, but for those that the command line overrides."""
    overridden = {each.name for each in flags}
    if has_model_argument:
        overridden.add("model")
    return [
        _flag_of_line(name, value)
        for config in flags
        if config.name == "config"
        for name, value in read_config_file(config.value).items()
        if name not in overridden
    ]


def _flag_of_line(name: str, value: str | list[str]) -> _Flag:
    """The flag that a line of the config file stands for."""
    if isinstance(value, list):
        if name in ("served-model-name", "api-key"):
            return _Flag(name, value, is_joined=True)
        return _Flag(name, [json.dumps([_adapter(each) for each in value])], is_joined=True)
    if _is_switch(name) and value.lower() in TRUE_WORDS:
        return _Flag(name)
    if _is_switch(name) and value.lower() in FALSE_WORDS:
        return _Flag(name.removeprefix("no-") if name.startswith("no-") else f"no-{name}")
    return _Flag(name, [value], is_joined=True)


def _why_unneeded(flag: _Flag) -> UnneededFlag | None:
    """Says why a flag can be left out, or returns None if it cannot. Raises SettingError for one that is refused."""
    name = vllm_flags.RENAMED.get(flag.name, flag.name)
    if name == "quantization" and any(fnmatchcase(flag.value, each) for each in vllm_flags.CHECKPOINT_FORMATS):
        reason = (
            "a checkpoint's format is read from its files, and weights in floats are quantized only by int8 or int4"
        )
        return UnneededFlag(f"--quantization {flag.value}", reason)
    if name == "tensor-parallel-size" and flag.value == "1":
        return UnneededFlag("--tensor-parallel-size 1", "that is the default")
    # argparse also takes the start of a flag's name.
    if name.removeprefix("no-") in _SETTINGS or any(each.startswith(name) for each in _SETTINGS):
        return None

    stem = name.removeprefix("no-") if _is_switch(name) else name.partition(".")[0]
    if neutral := _look_up(stem, vllm_flags.NEUTRAL):
        if flag.value not in neutral.values:
            raise SettingError(f"Octavo cannot honour vLLM's --{name} {flag.value[:40]}: {neutral.advice}.")
        return UnneededFlag(f"--{name} {flag.value}", neutral.reason)
    if advice := _look_up(stem, vllm_flags.REFUSED):
        if not name.startswith("no-"):
            raise SettingError(f"Octavo cannot honour vLLM's --{name}: {advice}.")
        return UnneededFlag(f"--{name}", "that is the default")
    if why := _look_up(stem, vllm_flags.NOT_NEEDED):
        return UnneededFlag(f"--{name}", why)
    return None


def _respelled(flag: _Flag) -> list[str]:
    """The words that give Octavo's parser the meaning of one flag."""
    name = vllm_flags.RENAMED.get(flag.name, flag.name)
    if name == "speculative-config":
        return _speculation_flags(name, flag.value)
    if name == "cpu-moe":  # llama.cpp's switch
        return ["--cpu-experts=none" if flag.value.lower() in FALSE_WORDS else "--cpu-experts=all"]
    if name == "spec-method":
        return _speculation_flags(name, json.dumps({"method": flag.value}))
    if name == "lora-modules" and flag.values:
        return [f"--{name}={_adapter(each)}" for each in flag.values]
    if name == "served-model-name" and len(flag.values) > 1:
        return [f"--{name}={flag.value}", f"--extra-model-names={json.dumps(flag.values[1:])}"]
    if len(flag.values) > 1:
        return [f"--{name}={each}" for each in flag.values]
    if name == "log-level" and flag.value.isupper():
        return [f"--{name}={flag.value.lower()}"]
    return [f"--{name}={flag.value}"] if flag.is_joined else [f"--{name}", *flag.values]


def _adapter(text: str) -> str:
    """Spells an adapter as NAME=PATH. vLLM also takes one as a JSON object."""
    with contextlib.suppress(ValueError, LookupError, TypeError):
        return "{name}={path}".format_map(json.loads(text))
    return text


def _speculation_flags(name: str, text: str) -> list[str]:
    """Octavo's flags for the JSON object of --speculative-config. `name` is the flag that the operator wrote."""
    try:
        config = dict(json.loads(text))
    except (ValueError, TypeError):
        raise SettingError(f"--{name} must be a JSON object.") from None
    method = str(config.get("method") or "draft_model")
    words = []
    if method.endswith("mtp"):
        words.append("--speculative=mtp")
    elif method.startswith("ngram"):
        words.append("--speculative=ngram")
    elif method != "draft_model":
        raise SettingError(
            f"Octavo cannot honour the method {method[:40]!r} of vLLM's --{name}: use --speculative auto."
        )
    elif "model" in config:
        words.append(f"--speculative={config['model']}")
    if "num_speculative_tokens" in config:
        words.append(f"--speculative-tokens={config['num_speculative_tokens']}")
    return words


def _is_switch(name: str) -> bool:
    """Whether it is a flag that needs no value, of ours or of vLLM's."""
    name = name.removeprefix("no-")
    return f"--{name}" in SWITCHES or name in vllm_flags.WITHOUT_VALUE.split()


def _look_up(name: str, table: dict[str, Entry]) -> Entry | None:
    """Finds a flag in a table of `config.vllm_flags`, each of whose keys lists several names."""
    return next((entry for names, entry in table.items() if name in names.split()), None)
