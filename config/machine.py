"""The cores and the memory that this process may really use, inside a container too."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

_ROOT = Path("/")


def default_threads(root: Path = _ROOT, cpus: Iterable[int] | None = None) -> int:
    """One thread for each physical core among `cpus` (the affinity mask), within the CPU quota.

    A quota is rounded down: threads wait for each other in every layer, so one that is throttled stalls them all.
    """
    if cpus is None:
        cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    cores = {_read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus}
    limits = [len(cores)]
    for group in _cgroups(root, "cpu"):
        v1 = [_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")]
        quota, period = _read(group / "cpu.max").split() or v1
        if quota.isdigit() and period.isdigit():  # no quota is "max" in v2 and -1 in v1
            limits.append(int(quota) // int(period))
    return max(1, min(limits))


def free_memory(root: Path = _ROOT) -> int:
    """The least of what the host has available and what each enclosing cgroup leaves, in bytes."""
    return max(0, min([_host_memory(root), *_cgroup_room(root)]))


def _host_memory(root: Path) -> int:
    kibibytes = _counters(root / "proc/meminfo").get("MemAvailable:")
    if kibibytes is None:  # not Linux, and no portable call tells what is free
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    return kibibytes * 1024


def _cgroup_room(root: Path) -> Iterator[int]:
    for group in _cgroups(root, "memory"):
        for limit_file, usage_file, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.high", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            if (limit := _read(group / limit_file)).isdigit():
                # The two file lists leave out shared memory and tmpfs, which the kernel cannot drop.
                stat = _counters(group / "memory.stat")
                reclaimable = stat.get(f"{prefix}active_file", 0) + stat.get(f"{prefix}inactive_file", 0)
                # In v1, this tells of a limit on a parent that a container cannot see.
                least = min(int(limit), stat.get("hierarchical_memory_limit", int(limit)))
                yield least - max(0, int(_read(group / usage_file) or 0) - reclaimable)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of all above it, in v2 and v1.

    Some may not exist: a container often has its own cgroup mounted at the top, whatever its path on the host.
    """
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / controllers
            if not mount.is_dir():
                mount = mount.with_name(controller)
            own = PurePosixPath(path.lstrip("/"))
            yield from (mount / folder for folder in (own, *own.parents))


def _counters(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _read(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
