import asyncio

from benchmarks.soak import Plan, Soak


def test_kills_preemption_disconnects_and_bad_requests_change_no_answer_and_leak_no_block():
    plan = Plan(requests=64, clients=16, kills=2, distinct=6, kv_cache_budget="12MiB", seed=1)
    report = asyncio.run(Soak(plan).run())
    assert report.faults == []
    assert report.counts["kills"] == 2
    assert all(report.counts[name] for name in ("compared", "dropped", "bad", "preemptions"))
