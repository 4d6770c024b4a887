"""The cores and the memory that this process may really use, inside a container too."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from config.topology import ROOT, read_cores, read_system_file


def default_threads(root: Path = ROOT, cpus: Iterable[int] | None = None) -> int:
    """One thread for each physical core among `cpus` (the affinity mask), within the CPU quota.

    A quota is rounded down: threads wait for each other in every layer, so one that is throttled stalls them all.
    """
    limits = [len(read_cores(root, cpus))]
    for group in _cgroups(root, "cpu"):
        if v2 := read_system_file(group / "cpu.max"):
            quota, period = v2.split()
        else:
            quota = read_system_file(group / "cpu.cfs_quota_us")
            period = read_system_file(group / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():  # no quota is "max" in v2 and -1 in v1
            limits.append(int(quota) // int(period))
    return max(1, min(limits))


class FreeMemory(NamedTuple):
    """The bytes that this process could still take."""

    host: int
    cgroup: int | None = None  # the least that any enclosing cgroup leaves; None where none has a limit

    @property
    def least(self) -> int:
        return self.host if self.cgroup is None else min(self.host, self.cgroup)


def measure_memory(root: Path = ROOT) -> FreeMemory:
    """Reads what the host and the cgroups leave free now."""
    rooms = [max(0, room) for room in _cgroup_room(root)]
    return FreeMemory(host=_host_memory(root), cgroup=min(rooms, default=None))


def free_memory(root: Path = ROOT) -> int:
    """The least of what the host has available and what each enclosing cgroup leaves, in bytes."""
    return measure_memory(root).least


def _host_memory(root: Path) -> int:
    kibibytes = _counters(root / "proc/meminfo").get("MemAvailable:")
    if kibibytes is None:  # not Linux, and no portable call tells what is free
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    return kibibytes * 1024


def _cgroup_room(root: Path) -> Iterator[int]:
    """Yields the bytes left under each memory limit of each enclosing cgroup. Page cache counts as free."""
    for group in _cgroups(root, "memory"):
        for limit_file, usage_file, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.high", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            if (limit := read_system_file(group / limit_file)).isdigit():
                # The two file lists leave out shared memory and tmpfs, which the kernel cannot drop.
                stat = _counters(group / "memory.stat")
                reclaimable = stat.get(f"{prefix}active_file", 0) + stat.get(f"{prefix}inactive_file", 0)
                # In v1, this tells of a limit on a parent that a container cannot see.
                least = min(int(limit), stat.get("hierarchical_memory_limit", int(limit)))
                used = int(read_system_file(group / usage_file) or 0)
                yield least - max(0, used - reclaimable)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of all above it, in v2 and v1.

    Some may not exist: a container often has its own cgroup mounted at the top, whatever its path on the host.
    """
    for line in read_system_file(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / controllers
            if not mount.is_dir():
                mount = mount.with_name(controller)
            own = PurePosixPath(path.lstrip("/"))
            yield from (mount / folder for folder in (own, *own.parents))


def _counters(path: Path) -> dict[str, int]:
    """Reads a file of lines with a name and a number, such as /proc/meminfo."""
    rows = (line.split() for line in read_system_file(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}
