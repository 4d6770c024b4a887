"""Blocks as files in one folder. docs/data-dir.md describes the format."""

import contextlib
import fcntl
import hashlib
import mmap
import os
import struct
import time
from pathlib import Path

import xxhash

from cache.prefix import Key

FORMAT = 1
_MAGIC = b"OCTAVOKV"
_HEADER = struct.Struct("<8sQ16s")  # the magic, the format, and a checksum of the file's name and its payload
_SUFFIX = ".block"
_UNFINISHED = ".unfinished"
_PAGE = 4096


def blocks_folder(data_dir: str, model: str | None = None) -> Path:
    """The folder for a model's blocks. Among several models each has a folder, and so a budget, of its own."""
    return Path(data_dir, "blocks", hashlib.sha256(model.encode()).hexdigest()[:16] if model else "")


def delete_blocks(folder: Path) -> None:
    """Deletes every block in a folder and in those within it. A worker may be at work there meanwhile."""
    for suffix in (_UNFINISHED, _SUFFIX):
        for path in folder.rglob(f"*{suffix}"):
            path.unlink(missing_ok=True)


class BlockBuffer:
    """Room for one file in whole pages of memory, as direct I/O needs, with at least a byte to spare."""

    def __init__(self, block_bytes: int) -> None:
        self.size = _HEADER.size + block_bytes
        pages_bytes = (self.size // mmap.PAGESIZE + 1) * mmap.PAGESIZE
        self.pages = memoryview(mmap.mmap(-1, pages_bytes, mmap.MAP_PRIVATE))
        self.header = self.pages[: _HEADER.size]
        self.payload = self.pages[_HEADER.size : self.size]


class BlockFiles:
    """Names, writes and reads the files of one model's blocks. Any method may raise OSError.

    Nothing is synced, since the checksum turns whatever a crash leaves into a miss.
    """

    def __init__(self, folder: Path, identity: bytes, block_bytes: int) -> None:
        """`identity` stands for all that decides a block's bytes, apart from its key."""
        self.folder = folder
        self.block_bytes = block_bytes
        self.file_bytes = _on_disk(_HEADER.size + block_bytes)
        self._namespace = hashlib.sha256(b"%d:%b" % (FORMAT, identity)).hexdigest()[:32]

    def name(self, key: Key) -> str:
        group, digest = key
        return f"{self._namespace}-{group}-{digest.hex()}{_SUFFIX}"

    def make_folder(self) -> None:
        if not self.folder.is_dir():
            for folder in (self.folder.parent, self.folder):
                folder.mkdir(0o700, exist_ok=True)

    def scan(self) -> dict[str, int]:
        """The size of every block there, whatever model it is of, and the least recently used first."""
        self.make_folder()
        found = []
        for entry in list(os.scandir(self.folder)):
            with contextlib.suppress(OSError):
                if entry.name.endswith(_UNFINISHED):
                    os.unlink(entry)
                elif entry.name.endswith(_SUFFIX) and entry.is_file():
                    found.append((entry.stat().st_mtime_ns, entry.name, _on_disk(entry.stat().st_size)))
        return {name: size for _, name, size in sorted(found)}

    def write(self, name: str, buffer: BlockBuffer) -> None:
        """Writes the buffer's payload under a header. The file gets its name only once it is whole."""
        unfinished = f"{self.folder}/{os.getpid()}{_UNFINISHED}"
        buffer.header[:] = _header(name, buffer.payload)
        rest = buffer.pages
        try:
            with open(unfinished, "wb", buffering=0, opener=_open_direct) as file:
                while rest:
                    rest = rest[file.write(rest) :]
                file.truncate(buffer.size)
            os.replace(unfinished, f"{self.folder}/{name}")
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(unfinished)
            raise
        self.touch(name)

    def read(self, name: str, buffer: BlockBuffer) -> bool:
        """Reads a file into the buffer, and tells whether it is just as it was written."""
        with open(f"{self.folder}/{name}", "rb", buffering=0, opener=_open_direct) as file:
            return file.readinto(buffer.pages) == buffer.size and buffer.header == _header(name, buffer.payload)

    def touch(self, name: str) -> bool:
        """Marks a file as used just now, and tells whether it is still there."""
        now = time.time_ns()  # the file system's own clock is too coarse to keep an order
        with contextlib.suppress(FileNotFoundError):
            os.utime(f"{self.folder}/{name}", ns=(now, now))
            return True
        return False

    def delete(self, name: str) -> None:
        (self.folder / name).unlink(missing_ok=True)


def _open_direct(path: str, flags: int) -> int:
    """Opens a file for direct I/O, where that can be had.

    The page cache would only hold a second copy of what is in the pool, and filling it takes time from the steps.
    """
    file = os.open(path, flags, 0o600)
    with contextlib.suppress(AttributeError, OSError):  # not every system and file system can
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
    return file


def _header(name: str, payload: memoryview) -> bytes:
    checksum = xxhash.xxh3_128(name.encode())
    checksum.update(payload)
    return _HEADER.pack(_MAGIC, FORMAT, checksum.digest())


def _on_disk(size: int) -> int:
    """What a file of this size takes on disk, in whole pages."""
    return -(-size // _PAGE) * _PAGE
