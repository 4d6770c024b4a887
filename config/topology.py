"""The machine's physical cores, their memory nodes and their speeds, and the core that each compute thread gets."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

ROOT = Path("/")


class Core(NamedTuple):
    cpu: int  # the first of its hardware threads that may be used
    node: int
    speed: int  # in proportion to the other cores'


def read_cores(root: Path = ROOT, cpus: Iterable[int] | None = None) -> list[Core]:
    """Those with a hardware thread among `cpus`, the affinity mask."""
    if cpus is None:
        cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    folders = {cpu: root / f"sys/devices/system/cpu/cpu{cpu}" for cpu in sorted(cpus)}
    firsts: dict[str | int, int] = {}
    for cpu, folder in folders.items():
        firsts.setdefault(read_system(folder / "topology/thread_siblings_list") or cpu, cpu)
    # Intel's efficient cores have half the vector units, which their clock does not show.
    efficient = _cpu_list(read_system(root / "sys/devices/cpu_atom/cpus"))
    measures = (
        {cpu: _number(folders[cpu] / "cpu_capacity") for cpu in firsts.values()},
        {cpu: 1 if cpu in efficient else 2 for cpu in firsts.values()},
        {cpu: _number(folders[cpu] / "cpufreq/cpuinfo_max_freq") // 1000 for cpu in firsts.values()},
    )
    speeds = next((each for each in measures if all(each.values()) and len(set(each.values())) > 1), {})
    nodes = {cpu: int(link.name[4:]) for cpu in firsts.values() for link in folders[cpu].glob("node[0-9]*")}
    return [Core(cpu, nodes.get(cpu, 0), speeds.get(cpu, 1)) for cpu in firsts.values()]


def assign_cores(cores: list[Core], threads: int) -> list[Core]:
    """A core for each thread, or none for any.

    With fewer threads than cores, other servers are likely to share the machine, and all would choose the same ones.
    """
    if threads != len(cores) or threads == 1 or not hasattr(os, "sched_setaffinity"):
        return []
    return sorted(cores, key=lambda core: (core.node, -core.speed))


def describe_cores(cores: list[Core]) -> str:
    if not cores:
        return ""
    nodes, uneven = len({core.node for core in cores}), len({core.speed for core in cores}) > 1
    spread = f" The weights are spread over {nodes} memory nodes." * (nodes > 1)
    return f" Each has a core of its own{', and faster cores take more of the work' * uneven}.{spread}"


def read_system(path: Path) -> str:
    """Empty where the system has no such file."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _number(path: Path) -> int:
    return int(text) if (text := read_system(path)).isdigit() else 0


def _cpu_list(text: str) -> set[int]:
    ranges = (part.split("-") for part in text.split(",") if part)
    return {cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)}
