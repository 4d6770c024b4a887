"""Hashes files once, and remembers each hash by the file's device, inode, size and times. Needs no torch."""

import contextlib
import hashlib
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import xxhash

from config.file_stamps import FilesChangedError
from engine.kernels.cpu.weight_file_format import PartialFile

HASHES = "hashes-v1"  # the folder within the weight cache's. Each file there has a hash and a checksum of it.
_LEAST_REMEMBERED_BYTES = 1 << 20  # a smaller file is as quick to hash again
_MOST_REMEMBERED = 4096  # files, of which the oldest are forgotten
_THREADS = 4
_SECOND_NS = 10**9
# Two changes within so long may get the same time. A file system whose times are whole seconds may count in twos.
_FINE_STEP_NS = 30_000_000
_COARSE_STEP_NS = 2 * _SECOND_NS + _FINE_STEP_NS
_hashing = threading.Lock()  # of the stages in one process, one hashes and the others recall


class FileIdentity(NamedTuple):
    """What the file system says of a file. While this stays the same, so do its bytes."""

    device: int
    inode: int
    size: int
    modified_ns: int
    changed_ns: int  # unlike the time of modification, no program can set this back

    @classmethod
    def of(cls, file: Path | int) -> "FileIdentity":
        status = os.stat(file)
        return cls(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class HashedFiles(NamedTuple):
    """Some files, and the hash that each had with that identity."""

    hashes: list[str]
    identities: dict[Path, FileIdentity]

    def require_unchanged(self) -> None:
        """Raises FilesChangedError unless all that has been read of the files since is what was hashed."""
        changed = [path for path, identity in self.identities.items() if not _is_unchanged(path, identity)]
        if changed:
            raise FilesChangedError(changed)


def hash_files(paths: list[Path], cache_folder: Path | None) -> HashedFiles:
    """Hashes the files, or recalls their hashes from the weight cache's folder, if there is one."""
    memory = cache_folder / HASHES if cache_folder else None
    with _hashing, ThreadPoolExecutor(_THREADS, "hasher") as threads:
        results = list(threads.map(lambda path: _hash(path, memory), paths))
    identities = {path: identity for path, (_, identity) in zip(paths, results, strict=True)}
    return HashedFiles([digest for digest, _ in results], identities)


def _hash(path: Path, memory: Path | None) -> tuple[str, FileIdentity]:
    with path.open("rb") as file:
        identity = FileIdentity.of(file.fileno())
        note = memory / "-".join(map(str, identity)) if memory and identity.size >= _LEAST_REMEMBERED_BYTES else None
        if note and (digest := _recall(note)):
            return digest, identity
        is_settled = _wait_until_settled(identity)
        digest = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
        if note and is_settled and FileIdentity.of(file.fileno()) == identity:
            _remember(note, digest)
    return digest, identity


def _wait_until_settled(identity: FileIdentity) -> bool:
    """Waits until a further change would get a later time. Returns False if the file's time lies in the future."""
    step = _FINE_STEP_NS if identity.changed_ns % _SECOND_NS else _COARSE_STEP_NS
    age = time.time_ns() - identity.changed_ns
    if age < step:
        time.sleep(min(step - age, step) / _SECOND_NS)
    return time.time_ns() - identity.changed_ns >= step


def _note_text(note: Path, digest: str) -> bytes:
    return f"{digest} {xxhash.xxh3_64_hexdigest(f'{note.name} {digest}'.encode())}\n".encode()


def _recall(note: Path) -> str | None:
    with contextlib.suppress(OSError):
        text = note.read_bytes()
        digest = text.partition(b" ")[0].decode(errors="replace")
        if text == _note_text(note, digest):
            return digest
    return None


def _remember(note: Path, digest: str) -> None:
    """Writes a note if it can. Without one, the next start only takes longer."""
    with contextlib.suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.closing(PartialFile(note)) as partial:
            os.write(partial.descriptor, _note_text(note, digest))
            partial.path.replace(note)
        notes = list(note.parent.iterdir())
        if len(notes) > _MOST_REMEMBERED:
            for oldest in sorted(notes, key=os.path.getmtime)[:-_MOST_REMEMBERED]:
                oldest.unlink()


def _is_unchanged(path: Path, earlier: FileIdentity) -> bool:
    """Compares the size and the times alone, since some network file systems make up inodes anew."""
    try:
        now = FileIdentity.of(path)
    except OSError:
        return False
    return now._replace(device=earlier.device, inode=earlier.inode) == earlier
