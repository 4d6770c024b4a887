import asyncio

from benchmarks.soak import Plan, Soak
from tests.e2e.hybrid_model import write_hybrid_model


def test_kills_preemption_disconnects_and_bad_requests_change_no_answer_and_leak_no_block():
    plan = Plan(requests=64, clients=16, kills=2, distinct=6, kv_cache_budget="12MiB", seed=1)
    report = asyncio.run(Soak(plan).run())
    assert report.faults == []
    assert report.counts["kills"] == 2
    assert all(report.counts[name] for name in ("compared", "dropped", "bad", "preemptions"))


def test_so_too_for_a_hybrid_gguf_with_its_mtp_head_an_adapter_and_the_disk_cache(tmp_path):
    model, adapter = write_hybrid_model(tmp_path)
    sizes = {"requests": 300, "clients": 24, "kills": 1, "distinct": 12, "kv_cache_budget": "8MiB"}
    report = asyncio.run(Soak(Plan(model, adapter=adapter, disk_cache_budget="32MiB", **sizes)).run())
    assert report.faults == []
    assert all(report.counts[name] for name in ("compared", "disk_read_blocks", "accepted_draft_tokens"))
