"""The weight cache's folder: which models are in use, and which go to make room for another. Needs no torch.

Each model has a folder within it. All that processes know of each other is in locks, which end with their holder:

- A shared lock on a model's folder says that it is in use.
- A lock on a partial file says that its writer lives.
- The lock on the whole folder is held while room is counted and promised. A promise is a partial file that lists
  the files to come, so two that write the same ones are not counted twice.
"""

import contextlib
import fcntl
import math
import os
import re
import shutil
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
import structlog

from config.settings import Settings
from config.sizes import format_size
from engine.kernels.cpu.weight_file_format import PARTIAL, PartialFile
from engine.models.weight_cache.errors import CacheUnusableError
from engine.models.weight_cache.hashes import HASHES

AUTO_BUDGET = 100 << 30
_MODEL_FOLDER = re.compile(r"weights-v\d+-[0-9a-f]{32}")  # nothing else in the folder is ever removed
_PROMISE = "promise"
_USE_SECONDS = 60  # how often the use of a model is noted
_MOST_SPARE_BYTES = 1 << 30  # A hundredth of the disk is left free, or this much.
_LEAST_SHARE = 0.9  # of its estimated size, that a model's files surely have


def cache_folder(settings: Settings) -> Path | None:
    """Where the settings put the weight cache, or None if it is off."""
    if settings.weight_cache == "off":
        return None
    if settings.weight_cache != "auto":
        return Path(settings.weight_cache)
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(user_cache).absolute() / "octavo" / "weights"


class WeightCache(NamedTuple):
    """The weight cache as a worker is to use it."""

    folder: Path
    budget: int | None = None  # None is `auto`
    is_needed: bool = False  # the plan has no room for all the weights in memory
    kept_experts: int | None = None  # of each layer's, in memory. The others are read as they are chosen. None is all.
    trims: bool = True  # the folder to its budget, once the model is loaded


class _Usage(NamedTuple):
    """What one model's folder takes."""

    path: Path
    last_used: float
    whole_bytes: int
    promised: dict[str, int]  # the bytes of each file that a writer is still to add


class ModelFolder:
    """One model's folder, which is in use for as long as this object lives. Any method may raise OSError."""

    def __init__(self, path: Path, budget: int | None) -> None:
        """`budget` bounds all the models' folders together. Without one, only those in use may exceed AUTO_BUDGET."""
        self.path = path
        self._budget = budget
        self._descriptor = _take_into_use(path)
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._last_noted = -math.inf
        self.note_use()
        self._sweep()

    def note_use(self) -> None:
        """Sets the folder's time, by which the least recently used is found. It is cheap enough for every step."""
        if time.monotonic() - self._last_noted > _USE_SECONDS:
            self._last_noted = time.monotonic()
            with contextlib.suppress(OSError):  # a read-only folder serves as well
                os.utime(self._descriptor)

    def reserve(self, sizes: dict[str, int]) -> PartialFile:
        """Makes room for files of these names and sizes, and promises it until the result is closed.

        Raises CacheUnusableError, and removes no model, if there cannot be room.
        """
        with _locked(self.path.parent, fcntl.LOCK_EX):
            self._make_room(sizes)
            with contextlib.ExitStack() as on_failure:
                promise = PartialFile(self.path / _PROMISE)
                on_failure.callback(promise.close)
                promise.path.write_bytes(msgspec.json.encode(sizes))
                on_failure.pop_all()
            return promise

    def trim(self) -> None:
        """Removes what the budget has no room for, where the models that are not in use suffice for that."""
        with contextlib.suppress(CacheUnusableError, OSError), _locked(self.path.parent, fcntl.LOCK_EX):
            self._make_room({})

    def _sweep(self) -> None:
        """Removes what dead writers have left, of any model."""
        for folder in (*_model_folders(self.path.parent), self.path.parent / HASHES):
            with contextlib.suppress(OSError):
                for path in list(folder.glob(f"*{PARTIAL}")):
                    with contextlib.suppress(OSError), _locked(path, fcntl.LOCK_EX | fcntl.LOCK_NB):
                        path.unlink()

    def _make_room(self, sizes: dict[str, int]) -> None:
        own = _usage(self.path)
        others = [_usage(folder) for folder in _model_folders(self.path.parent) if folder != self.path]
        size = sum(sizes.values())
        promised = sum(each for name, each in own.promised.items() if name not in sizes)
        promised += sum(sum(other.promised.values()) for other in others)
        held = own.whole_bytes + sum(other.whole_bytes for other in others) + promised
        over_budget = held + size - (AUTO_BUDGET if self._budget is None else self._budget)
        free = _disk_room(self.path) - promised
        over_disk = size - free if size else 0

        with contextlib.ExitStack() as locks:
            going: list[_Usage] = []
            freed = 0
            for other in sorted(others, key=lambda usage: usage.last_used):
                if freed >= max(over_budget, over_disk):
                    break
                if os.access(other.path, os.W_OK):
                    with contextlib.suppress(OSError):  # it is in use
                        locks.enter_context(_locked(other.path, fcntl.LOCK_EX | fcntl.LOCK_NB))
                        going.append(other)
                        freed += other.whole_bytes
            needs = f"it needs {format_size(size)} more in {self.path.parent}"
            if freed < over_disk:
                raise CacheUnusableError(f"{needs}, and the disk can spare only {format_size(max(0, free + freed))}")
            if freed < over_budget and self._budget is not None:
                raise CacheUnusableError(
                    f"{needs}, where weight-cache-budget is {format_size(self._budget)} and models in use take "
                    f"{format_size(held - freed)}"
                )
            for other in going:
                _remove(other)


def foresee_room(cache: WeightCache, sizes: dict[str, int], downloads: dict[Path, int]) -> None:
    """Raises CacheUnusableError if files of these names and sizes will surely find no room. Changes nothing.

    `downloads` are the bytes that other folders get first. A model's folder is named after its weights, which may not
    be here yet. So any folder with such files may be its own, and any other may be out of use by then.
    """
    size = sum(sizes.values())
    nearest = next(path for path in (cache.folder, *cache.folder.absolute().parents) if os.path.exists(path))
    models = [_file_sizes(folder) for folder in _model_folders(nearest)] if os.path.isdir(cache.folder) else []
    if any(files.keys() >= sizes.keys() and sum(files.values()) >= _LEAST_SHARE * size for files in models):
        return
    if not nearest.is_dir():
        raise CacheUnusableError(f"{cache.folder} cannot be made ({nearest} is not a folder)")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise CacheUnusableError(f"{nearest} cannot be written to")
    needs = f"it needs {format_size(size)} in {cache.folder}"
    if cache.budget is not None and size > cache.budget:
        raise CacheUnusableError(f"{needs}, where weight-cache-budget is {format_size(cache.budget)}")
    device = nearest.stat().st_dev
    download = sum(each for folder, each in downloads.items() if folder.stat().st_dev == device)
    room = _disk_room(nearest) + sum(sum(files.values()) for files in models) - download
    if size > room:
        after = f" after the download of {format_size(download)}" if download else ""
        raise CacheUnusableError(f"{needs}, and the disk can spare only {format_size(max(0, room))}{after}")


def _disk_room(folder: Path) -> int:
    """The bytes that may be written to the folder's disk. It is negative if less is free than should stay so."""
    disk = shutil.disk_usage(folder)
    return disk.free - min(disk.total // 100, _MOST_SPARE_BYTES)


def _file_sizes(folder: Path) -> dict[str, int]:
    """The bytes of each file in a model's folder, whole or partial. One that cannot be read counts as empty."""
    sizes = {}
    with contextlib.suppress(OSError):
        for path in folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                sizes[path.name] = path.stat().st_size
    return sizes


def _take_into_use(path: Path) -> int:
    """Makes the folder if need be, and returns a descriptor with a shared lock on it."""
    while True:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        except FileNotFoundError:
            continue
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return descriptor
        os.close(descriptor)  # it was removed before the lock was ours


@contextlib.contextmanager
def _locked(path: Path, operation: int) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        fcntl.flock(descriptor, operation)
        yield
    finally:
        os.close(descriptor)


def _model_folders(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if _MODEL_FOLDER.fullmatch(path.name) and not path.is_symlink()]


def _usage(folder: Path) -> _Usage:
    """Measures a model's folder. One that cannot be read is another user's, and counts as empty."""
    last_used = 0.0
    whole: dict[str, int] = {}
    promised: dict[str, int] = {}
    with contextlib.suppress(OSError):
        last_used = folder.stat().st_mtime
        for path in folder.iterdir():
            with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
                if path.name.startswith(_PROMISE):
                    promised |= msgspec.json.decode(path.read_bytes(), type=dict[str, int])
                elif path.suffix != PARTIAL:  # which has been promised
                    whole[path.name] = path.stat().st_size
    to_come = {name: size for name, size in promised.items() if name not in whole}
    return _Usage(folder, last_used, sum(whole.values()), to_come)


def _remove(model: _Usage) -> None:
    shutil.rmtree(model.path)
    message = f"Removed {model.path} ({format_size(model.whole_bytes)}), which was used least recently, to make room."
    structlog.get_logger().info(
        "weight_cache_evicted", message=message, folder=str(model.path), bytes=model.whole_bytes
    )
