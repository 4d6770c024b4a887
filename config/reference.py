"""Writes the table of settings into a page of the docs, from their declarations."""

import re
import sys
from pathlib import Path

from config.settings import Settings, accepted, flag

_TABLE = re.compile(r"^\| Flag \| Default \|.*\n(?:\|.*\n)*", re.MULTILINE)


def with_current_table(page: str) -> str:
    rows = ["| Flag | Default | Accepts | Meaning |\n", "| --- | --- | --- | --- |\n"]
    for name, field in Settings.model_fields.items():
        default = f"`{field.default}`" if field.default else "unset"
        rows.append(f"| `{flag(name)}` | {default} | {accepted(name)} | {field.description} |\n")
    before, after = _TABLE.split(page)
    return before + "".join(rows) + after


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(with_current_table(path.read_text()))
