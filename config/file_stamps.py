"""Tells whether a model's files are still the ones that were read, without reading them again."""

import contextlib
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from config.errors import StartupError

# The files of a folder that a model may be read from. A trainer's logs, state and checkpoints beside them are not.
_MODEL_FILES = (
    "*.safetensors",
    "*.safetensors.index.json",
    "*config*.json",
    "*.py",
    "tokenizer.*",
    "tiktoken.model",
    "vocab.*",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "modules.json",
    "[0-9]_*/config.json",  # the modules of a sentence-transformers model
    "[0-9]_*/model.safetensors",
)
_SHARD_NUMBER = re.compile(r"-\d+(?=-of-\d+\.\w+$)")
_MOST_NAMED = 3


class Stamp(NamedTuple):
    """What the file system says of a file. It has no inode, since some network file systems make those up anew."""

    size: int
    modified_ns: int
    changed_ns: int  # unlike the time of modification, no program can set this back


@dataclass(frozen=True)
class FileStamps:
    """The stamps that a model's files had at one moment. Two that are equal stand for the same files."""

    by_source: dict[Path, dict[Path, Stamp]] = field(default_factory=dict)  # a source is a folder or a single file

    @classmethod
    def of(cls, *sources: Path) -> "FileStamps":
        """Stamps each single file, and the model's files in each folder, as they are now."""
        return cls({source: _stamps_of(source) for source in sources})

    @property
    def bytes(self) -> int:
        """The size of all the files together."""
        return sum(stamp.size for _, stamp in self._stamped_files())

    def __or__(self, later: "FileStamps") -> "FileStamps":
        """Joins the sources of both.

        The earlier stamps stand, so that a change in between still shows, unless a source had none.
        """
        earlier = {source: stamps for source, stamps in self.by_source.items() if stamps}
        return FileStamps(self.by_source | later.by_source | earlier)

    def now(self) -> "FileStamps":
        """Stamps the same sources again."""
        return FileStamps.of(*self.by_source)

    def differences(self, other: "FileStamps") -> list[Path]:
        """The files that only one of the two has, or that they have with different stamps."""
        return sorted({path for path, _ in self._stamped_files() ^ other._stamped_files()})

    def mixes_shards_with(self, earlier: "FileStamps") -> bool:
        """Whether one set of shards has both replaced and unchanged files, as when a save is only partly done."""
        unchanged = {path for path, _ in earlier._stamped_files() & self._stamped_files()}
        replaced = {path for path, _ in earlier._stamped_files()} - unchanged
        return not _sets_of_shards(replaced).isdisjoint(_sets_of_shards(unchanged))

    def changed(self) -> list[Path]:
        """The files that have been written to, replaced, added or removed since."""
        return self.differences(self.now())

    def check(self) -> None:
        """Raises FilesChangedError if any file has changed."""
        if changed := self.changed():
            raise FilesChangedError(changed, self)

    def _stamped_files(self) -> set[tuple[Path, Stamp]]:
        return {each for stamps in self.by_source.values() for each in stamps.items()}


class FilesChangedError(StartupError):
    """A model's files have changed, so what has been read of them so far may not belong with the rest."""

    def __init__(self, paths: list[Path], files: FileStamps | None = None) -> None:
        """`paths` have changed, among all the model's `files`."""
        named = ", ".join(map(str, paths[:_MOST_NAMED]))
        if len(paths) > _MOST_NAMED:
            named += f" and {len(paths) - _MOST_NAMED} more"
        super().__init__(f"The model's files have changed since they were read: {named}.")
        self.paths = paths
        self.files = files or FileStamps.of(*paths)


def _sets_of_shards(paths: set[Path]) -> set[str]:
    """Each path without the shard's own number, as in model-of-00004.safetensors."""
    return {_SHARD_NUMBER.sub("", str(path)) for path in paths}


def _stamps_of(source: Path) -> dict[Path, Stamp]:
    """Stamps a source's files. One that is missing or out of reach gets none: whatever reads it says what is wrong."""
    stamps = {}
    for path in _files_of(source):
        with contextlib.suppress(OSError):
            status = path.stat()
            stamps[path] = Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return stamps


def _files_of(source: Path) -> list[Path]:
    with contextlib.suppress(OSError):
        if source.is_dir():
            return [path for pattern in _MODEL_FILES for path in source.glob(pattern)]
    return [source]
