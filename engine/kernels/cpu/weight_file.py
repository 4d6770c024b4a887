"""A mapped file of packed weights, whose pieces are checked on their first use, and packed again if damaged."""

import contextlib
import errno
import fcntl
import mmap
import os
import shutil
import sys
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from pathlib import Path
from typing import NoReturn, Self

import structlog

from config.errors import first_line
from config.logs import log_writer
from engine.kernels.cpu.file_mapping import FileMapping
from engine.kernels.cpu.weight_file_format import FileWriter, Index, aligned, checksum, read_index
from engine.kernels.disk_progress import DISK_PROGRESS

Repack = Callable[[int], bytes]  # packs a piece again, by its number, from the model's own files


class WeightFile:
    """One file of the weight cache. Piece `i` lies at `address + pieces[i].offset`, and may be read after `check`.

    Neither `address` nor `descriptor` ever changes, even when the file is written again.
    """

    def __init__(self, path: Path, descriptor: int, index: Index, repack: Repack, threads: Executor) -> None:
        """Maps the open file, and owns its descriptor. Nothing is read."""
        self.path = path
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False
        self.pieces = index.pieces
        self.contents = index.contents
        self.size = os.fstat(descriptor).st_size
        self._mapping = FileMapping(descriptor, self.size)
        self.address = self._mapping.address
        self._repack = repack
        self._threads = threads
        self._checked: set[int] = set()
        self._bypasses_page_cache = False
        self._stamp: tuple[int, int] | None = None  # from before the first piece was checked

    @classmethod
    def open(cls, path: Path, repack: Repack, threads: Executor) -> Self | None:
        """Maps the file at `path`. Returns None if none is there that can be used."""
        try:
            descriptor = os.open(path, os.O_RDONLY)
        except FileNotFoundError:
            return None
        index = read_index(descriptor, path)
        if index is None:
            os.close(descriptor)
            return None
        return cls(path, descriptor, index, repack, threads)

    def check(self, numbers: Iterable[int]) -> None:
        """Makes sure that these pieces are intact. A repair packs with the kernels' threads, so those must be idle."""
        unchecked = [number for number in numbers if number not in self._checked]
        if not unchecked:
            return
        stamp = self._stamp or self._current_stamp()
        if self._damaged(unchecked):
            self._repair()
        else:
            self._stamp = stamp
            self._checked.update(unchecked)

    def check_all(self) -> None:
        if len(self._checked) < len(self.pieces):
            self.check(range(len(self.pieces)))

    def bypass_page_cache(self) -> None:
        """Makes `read` go straight to the disk, if the file system can do that."""
        with contextlib.suppress(OSError):
            if sys.platform == "darwin":
                fcntl.fcntl(self.descriptor, fcntl.F_NOCACHE, 1)
            else:
                fcntl.fcntl(self.descriptor, fcntl.F_SETFL, os.O_DIRECT)
            self._bypasses_page_cache = True

    def read(self, number: int, into: memoryview) -> bool:
        """Reads a piece into memory that begins on a page, and returns whether it is intact. Any thread may call it.

        Every read is checked, so no change to the file can reach a result.
        """
        piece = self.pieces[number]
        size = aligned(piece.size, mmap.PAGESIZE)
        try:
            os.preadv(self.descriptor, [into[:size]], piece.offset)
            if sys.platform == "linux" and not self._bypasses_page_cache:
                os.posix_fadvise(self.descriptor, piece.offset, size, os.POSIX_FADV_DONTNEED)
        except OSError:
            return False
        DISK_PROGRESS.pieces += 1
        return checksum(into[: piece.size]) == piece.checksum

    def recover(self, number: int, into: memoryview) -> None:
        """Gives a piece whose `read` has failed, and repairs the file if need be. The kernels' threads must be idle."""
        if not self._is_intact(number):  # an earlier repair may have reached only the mapping
            self._repair()
        piece = self.pieces[number]
        into[: piece.size] = self._mapping.view(piece.offset, piece.size)
        if checksum(into[: piece.size]) != piece.checksum:
            self._end_process("was written to while it was in use")

    def require_unchanged(self) -> None:
        """Ends the process if the file has been written to since its first use. It must follow every computation.

        A mapping shows such a write at once, so what was computed may be wrong. A successor checks the file anew.
        """
        if self._stamp is not None and self._current_stamp() != self._stamp:
            self._end_process("was written to while it was in use")

    def _current_stamp(self) -> tuple[int, int]:
        """The file's size and time. The system changes the time before it changes the bytes."""
        try:
            status = os.fstat(self.descriptor)
        except OSError as error:  # another machine has removed it from a network file system
            self._end_process(f"can no longer be read ({error.strerror})")
        return status.st_size, status.st_mtime_ns

    def _damaged(self, numbers: list[int]) -> set[int]:
        verdicts = self._threads.map(self._is_intact, numbers)
        return {number for number, is_intact in zip(numbers, verdicts, strict=True) if not is_intact}

    def _is_intact(self, number: int) -> bool:
        piece = self.pieces[number]
        if piece.offset + piece.size > self._current_stamp()[0] or not self._mapping.populate(piece.offset, piece.size):
            return False
        DISK_PROGRESS.pieces += 1
        return checksum(self._mapping.view(piece.offset, piece.size)) == piece.checksum

    def _repair(self) -> None:
        """Packs every damaged piece again, into a new file, or else into memory."""
        stamp = self._current_stamp()
        numbers = list(range(len(self.pieces)))
        damaged = self._damaged(numbers)
        try:
            new_descriptor = self._write_again(damaged)
        except OSError as error:
            for number in damaged:
                self._mapping.replace_pages(self.pieces[number].offset, self._repacked(number))
            self.require_unchanged()
            with contextlib.suppress(OSError):
                self.path.unlink()
            outcome = f"packed again into memory, since the file cannot be written ({error.strerror})"
        else:
            self.require_unchanged()  # the last look at the old file
            self._mapping.replace_file(new_descriptor)
            os.dup2(new_descriptor, self.descriptor, inheritable=False)
            os.close(new_descriptor)
            if self._bypasses_page_cache:
                self.bypass_page_cache()
            stamp = self._current_stamp()
            outcome = "packed again, and the file was replaced"
        self._stamp = stamp
        self._checked.update(numbers)
        structlog.get_logger().warning(
            "weight_cache_repaired",
            message=f"{self.path} was damaged in {len(damaged)} of its {len(numbers)} pieces. Those were {outcome}.",
            file=str(self.path),
            pieces=len(damaged),
        )

    def _write_again(self, damaged: set[int]) -> int:
        """Replaces the file with one that has the same index, and opens that."""
        if shutil.disk_usage(self.path.parent).free < self.size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        with contextlib.closing(FileWriter(self.path)) as writer:
            for number, piece in enumerate(self.pieces):
                if number in damaged:
                    data = memoryview(self._repacked(number))
                else:
                    data = self._mapping.view(piece.offset, piece.size)
                if writer.append([data]) != piece:
                    self._end_process("was written to while it was in use")
            writer.commit(self.contents)
            return writer.reopen()

    def _repacked(self, number: int) -> bytes:
        cause = "they no longer hold the same weights"
        data = b""
        try:
            data = self._repack(number)
        except Exception as error:  # whatever it is, no step can be computed without this piece
            cause = first_line(error)
        if checksum(data) != self.pieces[number].checksum:
            with contextlib.suppress(OSError):
                self.path.unlink()  # so that a successor does not meet the same end
            self._end_process(f"is damaged, and cannot be packed again from the model's files ({cause})")
        return data

    def _end_process(self, fault: str) -> NoReturn:
        """Exits at once. An exception would fail the step's requests, which the front end can take to a successor."""
        message = f"{self.path} {fault}. The worker process ends, and its last step is not used."
        structlog.get_logger().error("weight_cache_lost", message=message, file=str(self.path))
        log_writer().flush()
        os._exit(1)
