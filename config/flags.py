"""Derives the flags from the settings' declarations: for a parser, its help, and the table in the docs.

`python -m config.flags PAGE` rewrites the table in a page of the docs.
"""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from config.settings import Settings, accepted, flag

SWITCHES = {flag(name) for name, field in Settings.model_fields.items() if field.annotation is bool}
TRUE_WORDS = {"true", "yes", "on", "1", "t", "y"}
FALSE_WORDS = {"false", "no", "off", "0", "f", "n"}
_REPEATABLE = ("api_key", "allowed_origins", "allowed_hosts", "allowed_media_domains", "lora_modules")
_TABLE = re.compile(r"^\| Flag \| Default \|.*\n(?:\|.*\n)*", re.MULTILINE)


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the MODEL argument, and a flag for each setting."""
    parser.add_argument("model_argument", nargs="?", metavar="MODEL", help="The same as --model.")
    group = parser.add_argument_group(
        "settings", "Each is also a variable and a line in .env: --max-model-len is OCTAVO_MAX_MODEL_LEN."
    )
    for name, field in Settings.model_fields.items():
        text = f"{field.description} Accepts {accepted(name)}."
        if field.default:
            text += f" Default: {field.default}."
        if flag(name) in SWITCHES:
            text += " The flag alone means true."
        action = "append" if name in _REPEATABLE else "store"
        group.add_argument(flag(name), action=action, metavar="VALUE", help=text.replace("`", ""))


def flag_values(args: argparse.Namespace) -> dict[str, str]:
    """The text of each setting whose flag was given. A repeated flag's values are joined by commas."""
    texts = {}
    for name in Settings.model_fields:
        value = getattr(args, name, None)
        if value is None:
            continue
        texts[name] = ",".join(each for each in value if each.strip()) if name in _REPEATABLE else value
    return texts


def is_switch_value(word: str) -> bool:
    """Whether a word after a true-or-false flag is its value. An empty one is, and means unset."""
    return word == "" or word.lower() in TRUE_WORDS | FALSE_WORDS


def spell_out_switches(words: Sequence[str]) -> list[str]:
    """Gives `--switch` and `--no-switch` their values, since argparse would take a MODEL that follows for one."""
    spelled = []
    for word, following in zip(words, [*words[1:], "--"], strict=False):
        negated = "--" + word.removeprefix("--no-")
        if word in SWITCHES and not is_switch_value(following):
            spelled.append(f"{word}=true")
        elif word.startswith("--no-") and negated in SWITCHES:
            spelled.append(f"{negated}=false")
        else:
            spelled.append(word)
    return spelled


def with_current_table(page: str) -> str:
    """Returns a page of the docs with its table of flags written afresh."""
    rows = ["| Flag | Default | Accepts | Meaning |\n", "| --- | --- | --- | --- |\n"]
    for name, field in Settings.model_fields.items():
        default = f"`{field.default}`" if field.default else "unset"
        rows.append(f"| `{flag(name)}` | {default} | {accepted(name)} | {field.description} |\n")
    before, after = _TABLE.split(page)
    return before + "".join(rows) + after


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(with_current_table(path.read_text()))
