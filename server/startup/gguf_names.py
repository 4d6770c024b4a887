"""Picks one quantization among the GGUF files of a repository or a folder, by their names alone."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import PurePosixPath

from config.errors import StartupError

USUAL = "Q4_K_M"
_ENDING = re.compile(r"(?:-\d{5}-of-(?P<count>\d{5}))?(?P<suffix>\.gguf)\Z", re.IGNORECASE)
_TAG = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3}(?![A-Z0-9]))*|B?FP?(?:16|32)|(?:MX|NV)FP4(?:_MOE)?)(?![A-Z0-9])"
)
# A vision tower, or a head that drafts for the model. Each is named after a quantization, as the model's files are.
_COMPANION = re.compile(r"mmproj|^(?:mtp|eagle3|dflash|dspark)-", re.IGNORECASE)


class ChoiceError(StartupError):
    """There are GGUF files, but the name does not say which."""


def quantizations(files: Iterable[str]) -> dict[str, str]:
    """The first file of each model among the files, by its tag. Where two share a tag, each goes by its path."""
    firsts: dict[str, str] = {}
    for file in sorted(files):
        ending = _ENDING.search(file)
        if ending is None:
            continue
        stem = file[: ending.start()]
        if _is_companion(stem):
            continue
        if ending["count"]:  # even where the first file is missing, so that the refusal names it
            firsts.setdefault(stem, f"{stem}-00001-of-{ending['count']}{ending['suffix']}")
        else:  # some publish the same model both whole and split
            firsts[stem] = file
    tags = {first: _tag(stem) for stem, first in firsts.items()}
    uses = Counter(tags.values())
    by_name = {tag if tag and uses[tag] == 1 else first: first for first, tag in tags.items()}
    return dict(sorted(by_name.items()))


def choose(source: str, files: Iterable[str], tag: str | None) -> str:
    """The first file of the model that the tag means. A file's name or path is a tag too."""
    files = list(files)
    offered = quantizations(files)
    if not offered:
        raise StartupError(f"{source} holds no GGUF model" + (f", so {tag!r} selects nothing." if tag else "."))
    if tag is None and len(offered) == 1:
        return next(iter(offered.values()))
    wanted = (USUAL if tag is None else tag).upper()
    models = [file for file in files if quantizations([file])]
    by_tag = [first for first in offered.values() if _tag(_ENDING.sub("", first)) == wanted]
    by_path = [file for file in models if file.upper() == wanted]
    by_name = [file for file in models if PurePosixPath(file).name.upper() == wanted]
    for found in by_tag, by_path, by_name:
        if len(found) == 1:
            return found[0]
        if found:
            raise ChoiceError(f"{source} has several files for {wanted}. Put one after the colon: {', '.join(found)}.")
    lacks = f"several quantizations, and no {USUAL}" if tag is None else f"no quantization {tag!r}"
    example = f"{source}:{next(iter(offered))}"
    raise ChoiceError(f"{source} has {lacks}. Choose one of {', '.join(offered)}, as in {example}.")


def _tag(stem: str) -> str | None:
    """The quantization that a path names: the last in the file's name, or else in that of its folder."""
    tags = _TAG.findall(stem.upper())
    return tags[-1] if tags else None


def _is_companion(stem: str) -> bool:
    """Whether a GGUF is no model itself: a vision tower, a draft head, an importance matrix or a hidden file."""
    name = PurePosixPath(stem).name
    if name.startswith(".") or _COMPANION.search(name):
        return True
    return "imatrix" in name.lower() and not _tag(name)  # with a tag, it is a model that was made with one
