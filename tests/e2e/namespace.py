"""A network namespace with only loopback, for Ray, which would otherwise probe cloud metadata addresses.

Run as a script inside it, this bridges a Unix socket to each port, until its standard input closes.
"""

import asyncio
import contextlib
import fcntl
import functools
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

PORTS = (8000, 8001)
_SET_FLAGS, _UP = 0x8914, 1


class Namespace:
    """`unavailable` says why there is none."""

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory()  # pytest's own would make too long a socket path
        self.folder, self.unavailable, self._holder = self._folder.name, None, None
        for flags, entry in (["-rn"], ["-U", "--preserve-credentials"]), (["-n"], []):
            try:
                command = ["unshare", *flags, sys.executable, "-P", __file__, self.folder]
                holder = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE
                )
            except OSError as error:
                self.unavailable = str(error)
                break
            if holder.stdout.readline():
                self._holder, self.unavailable = holder, None
                self.enter = ["nsenter", "-t", str(holder.pid), "-n", *entry]
                break
            self.unavailable = holder.communicate()[1].decode().strip() or "unshare failed"
        return self

    def __exit__(self, *_):
        if self._holder:
            self._holder.communicate()
        self._folder.cleanup()

    def socket_path(self, port):
        return f"{self.folder}/{port}"

    def pids(self):
        ours, found = Path(f"/proc/{self._holder.pid}/ns/net").readlink(), []
        for link in Path("/proc").glob("[0-9]*/ns/net"):
            with contextlib.suppress(OSError):
                found += [int(link.parts[2])] * (link.readlink() == ours)
        return found

    def listening_addresses(self):
        """In the kernel's hexadecimal."""
        rows = []
        for table in "tcp", "tcp6":
            with contextlib.suppress(FileNotFoundError), open(f"/proc/{self._holder.pid}/net/{table}") as lines:
                rows += map(str.split, lines)
        return {row[1].partition(":")[0] for row in rows if row[3] == "0A"}


async def _copy(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()


async def _bridge(port, reader, writer):
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        inner_reader, inner_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(_copy(reader, inner_writer), _copy(inner_reader, writer))


async def _hold(folder):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "the namespace has more than loopback"
    with socket.socket() as control:
        fcntl.ioctl(control, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    for port in PORTS:
        await asyncio.start_unix_server(functools.partial(_bridge, port), f"{folder}/{port}")
    print("ready", flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(_hold(sys.argv[1]))
