"""A read-only mapping of a file whose address stays when the file is replaced, which Python's own `mmap` cannot do."""

import ctypes
import errno
import mmap
import os
import sys
import weakref

_MAP_FIXED = 0x10  # on Linux and macOS alike
_MADV_POPULATE_READ = 22  # from Linux 5.14
_FAILED = ctypes.c_void_p(-1).value

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class FileMapping:
    """The first `size` bytes of a file, shared with every process that maps it, and on huge pages where possible."""

    def __init__(self, descriptor: int, size: int) -> None:
        self.size = size
        self.address = _map(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor)
        weakref.finalize(self, _libc.munmap, self.address, size).atexit = False
        self._ask_for_huge_pages()

    def view(self, offset: int, size: int) -> memoryview:
        return memoryview((ctypes.c_ubyte * size).from_address(self.address + offset)).cast("B")

    def populate(self, offset: int, size: int) -> bool:
        """Reads some pages in, and returns False if the system tells that touching them would end in SIGBUS."""
        if sys.platform != "linux" or _libc.madvise(self.address + offset, size, _MADV_POPULATE_READ) == 0:
            return True
        return ctypes.get_errno() in (errno.EINVAL, errno.ENOMEM, errno.EINTR)

    def replace_file(self, descriptor: int) -> None:
        """Maps another file at the same address."""
        _map(self.address, self.size, mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, descriptor)
        self._ask_for_huge_pages()

    def replace_pages(self, offset: int, data: bytes) -> None:
        """Puts the process's own memory, with these bytes, in the place of some of the file's pages."""
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
        _map(self.address + offset, len(data), mmap.PROT_READ | mmap.PROT_WRITE, flags, -1)
        ctypes.memmove(self.address + offset, data, len(data))

    def _ask_for_huge_pages(self) -> None:
        """Has the system read what is not in the page cache into huge pages. It is free to ignore that."""
        if sys.platform == "linux":
            _libc.madvise(self.address, self.size, mmap.MADV_HUGEPAGE)


def _map(address: int | None, size: int, protection: int, flags: int, descriptor: int) -> int:
    mapped: int = _libc.mmap(address, size, protection, flags, descriptor, 0)
    if mapped == _FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return mapped
