"""The machine's physical cores, their memory nodes and their speeds, and the core that each compute thread gets."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

ROOT = Path("/")


class Core(NamedTuple):
    """One physical core."""

    cpu: int  # the first of its hardware threads that may be used
    node: int
    speed: int  # in proportion to the other cores'


def read_cores(root: Path = ROOT, cpus: Iterable[int] | None = None) -> list[Core]:
    """Returns the physical cores that have a hardware thread among `cpus`, by default the affinity mask."""
    if cpus is None:
        cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    folders = {cpu: root / f"sys/devices/system/cpu/cpu{cpu}" for cpu in sorted(cpus)}
    first_of_core: dict[str | int, int] = {}
    for cpu, folder in folders.items():
        first_of_core.setdefault(read_system_file(folder / "topology/thread_siblings_list") or cpu, cpu)
    cores = {cpu: folders[cpu] for cpu in first_of_core.values()}
    speeds = _speeds(root, cores)
    nodes = {cpu: int(link.name.removeprefix("node")) for cpu in cores for link in cores[cpu].glob("node[0-9]*")}
    return [Core(cpu=cpu, node=nodes.get(cpu, 0), speed=speeds.get(cpu, 1)) for cpu in cores]


def _speeds(root: Path, folders: dict[int, Path]) -> dict[int, int]:
    """Each core's speed, by the first measure that all have and that tells them apart. Empty if they are alike."""
    capacity = {cpu: _number(folder / "cpu_capacity") for cpu, folder in folders.items()}
    # Intel's efficient cores have half the vector units, which their clock does not show.
    efficient = _cpu_list(read_system_file(root / "sys/devices/cpu_atom/cpus"))
    vector_units = {cpu: 1 if cpu in efficient else 2 for cpu in folders}
    clock = {cpu: _number(folder / "cpufreq/cpuinfo_max_freq") // 1000 for cpu, folder in folders.items()}
    for measure in capacity, vector_units, clock:
        if all(measure.values()) and len(set(measure.values())) > 1:
            return measure
    return {}


def assign_cores(cores: list[Core], threads: int) -> list[Core]:
    """Returns the core to which each thread is pinned, or an empty list if they are not to be pinned.

    With fewer threads than cores, other servers are likely to share the machine, and all would choose the same ones.
    """
    if threads != len(cores) or threads == 1 or not hasattr(os, "sched_setaffinity"):
        return []
    return sorted(cores, key=lambda core: (core.node, -core.speed))


def describe_cores(cores: list[Core]) -> str:
    """Says how the threads are pinned, in sentences to append to the log's line about them."""
    if not cores:
        return ""
    text = " Each has a core of its own"
    if len({core.speed for core in cores}) > 1:
        text += ", and faster cores take more of the work"
    nodes = len({core.node for core in cores})
    if nodes > 1:
        text += f". The weights are spread over {nodes} memory nodes"
    return text + "."


def read_system_file(path: Path) -> str:
    """Reads a file of /proc or /sys. The text is empty where the system has no such file."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _number(path: Path) -> int:
    text = read_system_file(path)
    return int(text) if text.isdigit() else 0


def _cpu_list(text: str) -> set[int]:
    """Parses the kernel's list of CPUs, as in 0-3,8."""
    ranges = (part.split("-") for part in text.split(",") if part)
    return {cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)}
