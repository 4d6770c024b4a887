"""Which core each thread gets, on made-up machines."""

import pytest

from config.topology import Core, assign_cores, describe_cores, read_cores


def machine(root, cpus, siblings=str, node=None, **files):
    for cpu in cpus:
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        own = {"topology/thread_siblings_list": siblings} | {name.replace("__", "/"): of for name, of in files.items()}
        for name, value in own.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(f"{value(cpu)}\n")
        if node:
            (folder / f"node{node(cpu)}").mkdir()


@pytest.fixture
def two_sockets(tmp_path):
    """Eight cores of two threads, numbered by turns between the sockets as on many Xeons."""
    machine(tmp_path, range(16), lambda cpu: f"{cpu % 8},{cpu % 8 + 8}", node=lambda cpu: cpu % 2)
    return tmp_path


def test_the_threads_of_a_node_are_neighbours_and_no_two_share_a_core(two_sockets):
    cores = assign_cores(read_cores(two_sockets, range(16)), 8)
    assert [core.cpu for core in cores] == [0, 2, 4, 6, 1, 3, 5, 7]
    assert describe_cores(cores) == " Each has a core of its own. The weights are spread over 2 memory nodes."


def test_only_the_affinity_mask_is_used(two_sockets):
    assert assign_cores(read_cores(two_sockets, {3, 9, 11}), 2) == [Core(3, 1, 1), Core(9, 1, 1)]


@pytest.mark.parametrize("threads", [1, 7, 9])
def test_threads_that_are_not_one_for_each_core_are_not_pinned(two_sockets, threads):
    assert assign_cores(read_cores(two_sockets, range(16)), threads) == []


def test_intel_s_efficient_cores_count_half_whatever_their_clock(tmp_path):
    siblings = {0: "0-1", 1: "0-1", 2: "2-3", 3: "2-3"}
    clock = {"cpufreq__cpuinfo_max_freq": lambda cpu: 4_700_000 if cpu < 4 else 3_500_000}
    machine(tmp_path, range(7), lambda cpu: siblings.get(cpu, cpu), cpu_capacity=lambda _: 1024, **clock)
    (tmp_path / "sys/devices/cpu_atom").mkdir()
    (tmp_path / "sys/devices/cpu_atom/cpus").write_text("4-5,6\n")
    cores = assign_cores(read_cores(tmp_path, range(7)), 5)
    assert [(core.cpu, core.speed) for core in cores] == [(0, 2), (2, 2), (4, 1), (5, 1), (6, 1)]
    assert "faster cores take more" in describe_cores(cores)


@pytest.mark.parametrize(("name", "unit"), [("cpu_capacity", 1), ("cpufreq__cpuinfo_max_freq", 1000)])
def test_the_big_cores_come_first(tmp_path, name, unit):
    machine(tmp_path, range(4), **{name: lambda cpu: unit * (400 if cpu < 2 else 1024)})
    cores = assign_cores(read_cores(tmp_path, range(4)), 4)
    assert [(core.cpu, core.speed) for core in cores] == [(2, 1024), (3, 1024), (0, 400), (1, 400)]


def test_a_system_that_tells_nothing_has_equal_cores_on_one_node(tmp_path):
    assert read_cores(tmp_path, range(2)) == [Core(0, 0, 1), Core(1, 0, 1)]
