"""The budget's rules hold on every device, and all that is said of them names the device."""

import pytest
from structlog.testing import capture_logs

from engine.startup.plan_log import log_plan, plan_warnings
from tests.engine.startup.published import GIB, cards, outline, placed, published

EXPERTS = published("Qwen3-30B-A3B")
DENSE = published("Llama-3.3-70B")
LAYER_BLOCK = 32 * 2 * 8 * 128 * 2  # of Llama: tokens, keys and values, heads, their size, and float16


def warnings(plan):
    notices = list(plan_warnings(plan))
    assert len({notice.event for notice in notices}) == len(notices)
    return {notice.event: notice.as_event() for notice in notices}


def cut_unevenly(gpus=None, **settings):
    return placed(DENSE, gpus or cards(48, 48), pipeline_layers=(30, 50), **settings)[0]


def test_a_budget_in_bytes_is_for_each_device_and_the_largest_part_of_a_block_decides():
    reserve = cut_unevenly().reserve_bytes
    plan = cut_unevenly(kv_cache_budget=reserve + 300 * 50 * LAYER_BLOCK)
    assert (plan.blocks, plan.max_model_len, plan.deciding.name) == (300, 9600, "cuda:1")
    assert [device.budget.blocks for device in plan.devices] == [500, 300]
    assert cut_unevenly(kv_cache_budget=reserve + 300 * 50 * LAYER_BLOCK - 1).blocks == 299


@pytest.mark.parametrize("layers_paid", [0, 30, 50])
def test_zero_blocks_on_any_device_warn_once_of_the_one_that_needs_most_and_leave_the_pool_unbounded(layers_paid):
    reserve = cut_unevenly().reserve_bytes
    minimum = reserve + 50 * LAYER_BLOCK
    plan = cut_unevenly(kv_cache_budget=min(reserve + layers_paid * LAYER_BLOCK, minimum - 1))
    [warning] = warnings(plan).values()
    assert (plan.blocks, plan.max_model_len) == (None, 131072)
    assert (warning["directive"], warning["device"], warning["minimum_budget_bytes"]) == ("bytes", "cuda:1", minimum)
    assert "zero blocks on cuda:1" in warning["message"]
    assert cut_unevenly(kv_cache_budget=minimum).blocks == 1


def test_under_auto_the_device_with_the_least_room_decides_whatever_its_part_of_a_block():
    plan = cut_unevenly(cards(20, 48))
    assert plan.deciding.name == "cuda:0" and plan.blocks == plan.devices[0].room_blocks < plan.devices[1].room_blocks
    capped = warnings(plan)["max_model_len_capped"]
    assert capped["device"] == "cuda:0" and "more on cuda:0" in capped["message"]


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_where_no_placement_has_room_the_device_that_lacks_it_is_named_and_nothing_is_refused(device):
    plan, _ = placed(DENSE, cards(12, 12), host=4 * GIB, device=device)
    [warning] = warnings(plan).values()
    assert plan.gpu and plan.blocks is None and (warning["directive"], warning["device"]) == ("auto", "cpu")
    assert "no room for a KV cache on cpu" in warning["message"] and "reserve" not in warning["message"]
    assert not warnings(placed(DENSE, cards(12, 12), host=4 * GIB, device=device, kv_cache_budget="none")[0])


def test_a_host_needs_room_for_the_experts_that_it_holds():
    def with_host(size, **settings):
        plan, _ = placed(EXPERTS, cards(12), host=size, weight_cache="off", max_model_len=4096, **settings)
        return plan

    needed = with_host(64 * GIB).devices[1].memory_with(0)
    assert with_host(needed).blocks and not warnings(with_host(needed))
    short = with_host(needed - 2)
    assert short.blocks is None and "experts on cpu" in warnings(short)["kv_budget_zero_blocks"]["message"]
    bounded = with_host(needed - 2, kv_cache_budget="400MiB")
    assert bounded.blocks and warnings(bounded)["kv_budget_exceeds_memory"]["device"] == "cpu"


def test_a_budget_exceeds_only_the_memory_of_a_device_that_would_spend_more_than_it_has():
    room = cut_unevenly(cards(20, 48)).devices[0].room_bytes
    assert "kv_budget_exceeds_memory" not in warnings(cut_unevenly(cards(20, 48), kv_cache_budget=room * 8 // 5))
    exceeded = warnings(cut_unevenly(cards(20, 48), kv_cache_budget=room * 9 // 5))["kv_budget_exceeds_memory"]
    assert (exceeded["device"], exceeded["room_bytes"]) == ("cuda:0", room)


def test_the_limits_on_memory_hold_on_each_device():
    plan, _ = placed(DENSE, cards(48, 32), memory_limit="30GiB", gpu_memory_utilization=0.75, kv_cache_budget="none")
    assert [(each.available_bytes, each.cause) for each in plan.devices] == [
        (30 * GIB, "memory_limit"),
        (24 * GIB, "gpu_memory_utilization"),
    ]
    first = plan.devices[0]
    room = 30 * GIB - first.parts_bytes - first.reserve_bytes
    assert plan.may_grow(room - 1, 1, GIB, stage=0) and not plan.may_grow(room, 1, GIB, stage=0)
    assert plan.may_grow(room, 1, GIB, stage=1)  # which has fewer layers


def test_the_advised_share_of_the_gpus_is_one_that_suits_them_all():
    capped = warnings(cut_unevenly(cards(80, 80), gpu_memory_utilization=0.4))["max_model_len_capped"]
    [_, advised] = capped["message"].split("raise --gpu-memory-utilization to ")
    share = float(advised.partition(". ")[0])
    assert cut_unevenly(cards(80, 80), gpu_memory_utilization=share).max_model_len == 131072
    assert cut_unevenly(cards(80, 80), gpu_memory_utilization=share - 0.01).max_model_len < 131072


def test_the_log_says_where_each_part_runs_and_why():
    plan, _ = placed(EXPERTS, cards(12), max_model_len=4096)
    with capture_logs() as log:
        log_plan(plan)
    placement, ready = log
    assert "layers 0-47 on cuda:0 (12 GiB card), with the experts of 22 layers on the CPU" in placement["message"]
    assert placement["reason"] in placement["message"] and "has 11.5 GiB free" in placement["reason"]
    assert placement["stages"] == [
        {"device": "cuda:0", "first_layer": 0, "layers": 48, "cpu_experts": 22, "threads": 8}
    ]
    assert ready["blocks"] == (ready["budget_bytes"] - ready["reserve_bytes"]) // ready["block_bytes"]


@pytest.mark.parametrize(("spec", "gpus"), [(DENSE, cards(80)), (EXPERTS, ())], ids=["no experts", "no GPU"])
def test_cpu_experts_that_cannot_apply_are_ignored_with_a_warning(spec, gpus):
    plan, _ = placed(spec, gpus, cpu_experts="all")
    assert outline(plan)[1] == 0 and warnings(plan)["setting_ignored"]["setting"] == "OCTAVO_CPU_EXPERTS"
    assert "setting_ignored" not in warnings(placed(spec, gpus)[0])


@pytest.mark.parametrize("stages", [2, 3, 4, 8])
def test_a_sequence_takes_little_more_in_stages_than_in_one(stages):
    def sequence_bytes(plan):
        return plan.layout.peak_blocks(131072) * plan.layout.block_bytes

    spec = published("Gemma-3-27B")
    cut, _ = placed(spec, host=256 * GIB, threads=24, pipeline_parallel_size=stages)
    assert sequence_bytes(cut) < 1.1 * sequence_bytes(placed(spec, host=256 * GIB)[0])
