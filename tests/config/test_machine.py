import os

import pytest

from config.machine import default_threads, free_memory

V2 = {"proc/self/cgroup": "0::/pod/app\n"}
V1 = {"proc/self/cgroup": "5:cpuset:/other\n4:memory:/pod/app\n3:cpu,cpuacct:/pod/app\n0::/\n"}
HOST = {"proc/meminfo": "MemTotal: 4000 kB\nMemFree: 10 kB\nMemAvailable: 1000 kB\n"}


@pytest.fixture
def machine(tmp_path):
    def write(files, cgroups=None):
        for name, text in (files | {f"sys/fs/cgroup/{name}": text for name, text in (cgroups or {}).items()}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}")
        return tmp_path

    return write


def v2_memory(folder, limit, usage, stat=""):
    return {f"{folder}/memory.max": limit, f"{folder}/memory.current": usage, f"{folder}/memory.stat": stat}


def v1_memory(folder, limit, usage, stat=""):
    files = {"limit_in_bytes": limit, "usage_in_bytes": usage, "stat": stat}
    return {f"memory/{folder}/memory.{name}": text for name, text in files.items()}


def v2_cpu(folder, quota):
    return {f"{folder}/cpu.max": f"{quota or 'max'} 100000\n"}


def v1_cpu(folder, quota, mount="cpu,cpuacct"):
    return {f"{mount}/{folder}/cpu.cfs_quota_us": quota or -1, f"{mount}/{folder}/cpu.cfs_period_us": 100000}


each_memory = pytest.mark.parametrize(("own", "memory"), [(V1, v1_memory), (V2, v2_memory)], ids=["v1", "v2"])
each_cpu = pytest.mark.parametrize(("own", "cpu"), [(V1, v1_cpu), (V2, v2_cpu)], ids=["v1", "v2"])


def test_without_a_cgroup_the_hosts_available_memory_is_free(machine):
    assert free_memory(machine(HOST)) == 1_024_000


def test_a_host_without_proc_offers_part_of_its_physical_memory(machine):
    assert 0 < free_memory(machine({})) < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def test_a_cgroup_without_a_limit_leaves_the_hosts_figure(machine):
    assert free_memory(machine(HOST | V2, v2_memory("pod/app", "max", 500))) == 1_024_000
    assert free_memory(machine(HOST | V1, v1_memory("pod/app", 9223372036854771712, 500))) == 1_024_000


@each_memory
@pytest.mark.parametrize(
    ("limit", "usage", "free"), [(9000, 2000, 7000), (9000, 9500, 0), (5_000_000, 2000, 1_024_000)]
)
def test_free_memory_is_the_lesser_of_the_cgroups_and_the_hosts(machine, own, memory, limit, usage, free):
    assert free_memory(machine(HOST | own, memory("pod/app", limit, usage))) == free


def test_a_v1_limit_on_a_parent_out_of_sight_counts(machine):
    own = v1_memory("pod/app", 9223372036854771712, 500, "hierarchical_memory_limit 9000\n")
    assert free_memory(machine(HOST | V1, own)) == 8500


@each_memory
def test_a_parent_that_other_containers_have_filled_is_the_limit(machine, own, memory):
    assert free_memory(machine(HOST | own, memory("pod/app", 9000, 1000) | memory("pod", 20000, 17000))) == 3000


@each_memory
def test_a_container_that_sees_its_cgroup_at_the_top_finds_its_limit(machine, own, memory):
    assert free_memory(machine(HOST | own, memory(".", 9000, 1000))) == 8000


def test_v2_page_cache_is_free_but_shared_memory_is_not(machine):
    stat = "anon 1000\nfile 7000\nshmem 2000\nactive_file 1000\ninactive_file 4000\n"
    assert free_memory(machine(HOST | V2, v2_memory("pod/app", 9000, 8000, stat))) == 6000


def test_v1_page_cache_of_the_whole_subtree_is_free(machine):
    stat = "cache 9\ninactive_file 9\ntotal_cache 7000\ntotal_active_file 1000\ntotal_inactive_file 4000\n"
    assert free_memory(machine(HOST | V1, v1_memory("pod/app", 9000, 8000, stat))) == 6000


def test_the_v2_throttling_mark_is_a_limit_too(machine):
    assert free_memory(machine(HOST | V2, v2_memory("pod/app", "max", 1000) | {"pod/app/memory.high": 5000})) == 4000


@each_cpu
@pytest.mark.parametrize(
    ("quota", "threads"), [(None, 8), (50_000, 1), (299_999, 2), (300_000, 3), (6_400_000, 8)], ids=str
)
def test_threads_stay_within_the_cpu_quota(machine, own, cpu, quota, threads):
    assert default_threads(machine(own, cpu("pod/app", quota)), range(8)) == threads


@each_cpu
def test_a_parents_tighter_quota_wins(machine, own, cpu):
    assert default_threads(machine(own, cpu("pod/app", 600_000) | cpu("pod", 200_000)), range(8)) == 2


def test_a_v1_quota_is_found_under_the_controllers_short_name(machine):
    assert default_threads(machine(V1, v1_cpu(".", 200_000, mount="cpu")), range(8)) == 2


@pytest.mark.parametrize(("cpus", "threads"), [(range(8), 4), ([0, 4], 1), ([4, 5, 6], 3)])
def test_hyperthreads_of_one_core_count_once(machine, cpus, threads):
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    root = machine({topology.format(cpu): f"{cpu % 4},{cpu % 4 + 4}\n" for cpu in range(8)})
    assert default_threads(root, cpus) == threads


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no affinity masks")
def test_threads_follow_the_affinity_mask(machine):
    allowed = os.sched_getaffinity(0)
    assert default_threads(machine({})) == len(allowed)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        assert default_threads(machine({})) == 1
    finally:
        os.sched_setaffinity(0, allowed)
