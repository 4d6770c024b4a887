"""A block's file, byte for byte, with and without direct I/O."""

import errno
import fcntl
import mmap
import random

import pytest
import xxhash

from cache.disk.files import BlockBuffer, BlockFiles


def refuse(*_):
    raise OSError(errno.EINVAL, "Invalid argument")


@pytest.mark.parametrize("direct", [True, False])
@pytest.mark.parametrize("size", [1, mmap.PAGESIZE - 33, mmap.PAGESIZE - 32, mmap.PAGESIZE - 31, 45 << 14])
def test_a_file_is_as_documented_wherever_it_ends_in_a_page(tmp_path, monkeypatch, size, direct):
    if not direct:
        monkeypatch.setattr(fcntl, "fcntl", refuse)
    files, block = BlockFiles(tmp_path, b"", size), random.Random(size).randbytes(size)
    (written := BlockBuffer(size)).payload[:] = block
    files.write("name", written)
    expected = b"OCTAVOKV\1\0\0\0\0\0\0\0" + xxhash.xxh3_128_digest(b"name" + block) + block
    assert (tmp_path / "name").read_bytes() == expected
    assert files.read("name", read := BlockBuffer(size)) and read.payload == block

    for other in expected[:-1], expected + b"\0":
        (tmp_path / "name").write_bytes(other)
        assert not files.read("name", read)
