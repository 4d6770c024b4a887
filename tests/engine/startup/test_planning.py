import re

import pytest
from structlog.testing import capture_logs

from config.errors import StartupError
from config.settings import Settings
from engine.startup.plan_log import log_plan
from tests.engine.startup.specs import GIB, MIB, SMOLLM2_135M, plan_memory

BLOCK = 737_280  # 30 layers, keys and values, 3 heads of 64, 32 tokens, 2 bytes
NORMS = 61 * 576  # parameters that are float32 in every dtype
# With 2 lanes the reserve is far below one block, and with 512 far above.
RESERVE = {2: 50_688, 512: 12_976_128}


def planned(lanes=2, free=16 * GIB, **settings):
    """The plan and the warnings that it logs."""
    plan = plan_memory(Settings(**settings), SMOLLM2_135M, lanes, free)
    with capture_logs() as events:
        log_plan(plan)
    *warnings, ready = events
    assert ready.items() >= ({"event": "kv_cache_ready"} | plan.cache_fields()).items()
    assert all(warning["log_level"] == "warning" for warning in warnings)
    return plan, warnings


@pytest.mark.parametrize(
    ("lanes", "budget"),
    [(lanes, budget) for lanes, r in RESERVE.items() for budget in (0, 1, r // 2, r - 1, r, r + BLOCK - 1)],
)
def test_a_budget_below_the_reserve_and_one_block_warns_once_and_is_unbounded(lanes, budget):
    plan, (warning,) = planned(lanes, kv_cache_budget=budget)
    assert (plan.blocks, plan.max_model_len) == (None, 8192)
    assert (warning["event"], warning["directive"]) == ("kv_budget_zero_blocks", "bytes")
    figures = [budget, RESERVE[lanes], RESERVE[lanes] + BLOCK]
    assert [warning["budget_bytes"], warning["reserve_bytes"], warning["minimum_budget_bytes"]] == figures
    assert [int(word) for word in warning["message"].replace(".", "").split() if word.isdigit()] == figures


@pytest.mark.parametrize("lanes", RESERVE)
def test_the_reserve_and_one_block_is_a_pool_of_one(lanes):
    plan, warnings = planned(lanes, kv_cache_budget=RESERVE[lanes] + BLOCK, max_model_len=32)
    assert warnings == []
    assert plan.cache_fields() == {
        "directive": "bytes",
        "budget_bytes": RESERVE[lanes] + BLOCK,
        "reserve_bytes": RESERVE[lanes],
        "block_bytes": BLOCK,
        "block_tokens": 32,
        "state_bytes": 0,
        "blocks": 1,
        "slab_blocks": 1,
    }


@pytest.mark.parametrize(
    "settings", [{"kv_cache_budget": "1g"}, {"max_model_len": 64}, {"max_num_seqs": 1, "max_num_batched_tokens": 8}]
)
def test_the_reserve_depends_on_neither_budget_nor_context_nor_batch(settings):
    assert planned(512, **settings)[0].reserve_bytes == RESERVE[512]


def test_auto_gives_the_cache_all_that_the_other_parts_leave():
    plan, warnings = planned(free=4 * GIB)
    parts = {part.name: part.bytes for part in plan.parts}
    assert warnings == []
    assert list(parts) == ["weights", "activations", "headroom"]
    assert parts["weights"] == 2 * 134_515_008 + 2 * NORMS  # the checkpoint's parameters
    assert 0 <= 4 * GIB - sum(parts.values()) - RESERVE[2] - plan.blocks * BLOCK < BLOCK


def test_auto_takes_the_lesser_of_free_memory_and_the_limit():
    blocks = planned(free=2 * GIB)[0].blocks
    assert planned(free=2 * GIB, memory_limit="8g")[0].blocks == blocks
    assert planned(free=8 * GIB, memory_limit="2g")[0].blocks == blocks
    assert planned(free=8 * GIB)[0].blocks > blocks


@pytest.mark.parametrize("shortage", [{"free": 100 * MIB}, {"memory_limit": "100m"}])
def test_auto_without_room_blames_the_model_and_not_the_reserve(shortage):
    plan, (warning,) = planned(**shortage)
    assert plan.blocks is None
    assert (warning["event"], warning["directive"]) == ("kv_budget_zero_blocks", "auto")
    assert warning["model_bytes"] > 269_000_000 > warning["available_bytes"] == 100 * MIB
    assert f"needs {warning['model_bytes'] / 2**30:.1f} GiB" in warning["message"]
    assert "100.0 MiB of memory is available" in warning["message"]
    assert "reserve" not in str(warning)


def test_the_budget_that_the_warning_advises_gives_a_useful_context():
    [advised] = re.findall(r"Raise --kv-cache-budget to (\d+)MiB", planned(kv_cache_budget=1)[1][0]["message"])
    assert planned(kv_cache_budget=f"{int(advised) - 1}MiB")[0].max_model_len < 4096
    assert planned(kv_cache_budget=f"{advised}MiB")[0].max_model_len >= 4096


@pytest.mark.parametrize(
    ("shortage", "limit", "memory"),
    [
        ({"memory_limit": "100m"}, True, False),
        ({"free": 100 * MIB}, False, True),
        ({"free": 100 * MIB, "memory_limit": "8g"}, False, True),
        ({"free": 200 * MIB, "memory_limit": "100m"}, True, True),
    ],
)
def test_auto_without_room_names_each_cause_and_no_other(shortage, limit, memory):
    message = planned(**shortage)[1][0]["message"]
    assert ("--memory-limit" in message, "more memory" in message, "quantization" in message) == (limit, memory, False)


def test_the_limit_that_the_warning_advises_gives_a_useful_context():
    [advised] = re.findall(r"--memory-limit to (\d+)MiB", planned(memory_limit="100m")[1][0]["message"])
    assert planned(memory_limit=f"{int(advised) - 1}MiB")[0].max_model_len < 4096
    assert planned(memory_limit=f"{advised}MiB")[0].max_model_len >= 4096


@pytest.mark.parametrize("given", [None, "int8", "int4"])
def test_quantization_is_advised_just_where_it_makes_room(given):
    advised = set()
    for free in range(800 * MIB, 1100 * MIB, 10 * MIB):
        plan, warnings = planned(free=free, quantization=given)
        if plan.blocks is None:
            advice = re.findall(r"--quantization (\w+), which leaves room for ([\d,]+)", warnings[0]["message"])
            assert bool(advice) == bool(planned(free=free, quantization="int4")[0].blocks)
            for name, tokens in advice:
                assert f"{planned(free=free, quantization=name)[0].max_model_len:,}" == tokens
                advised.add(name)
    assert advised == {None: {"int8", "int4"}, "int8": {"int4"}, "int4": set()}[given]


def test_none_is_unbounded_without_a_warning():
    plan, warnings = planned(free=100 * MIB, kv_cache_budget="none")
    assert (plan.blocks, plan.tokens, plan.sequences, plan.max_model_len, warnings) == (None, None, None, 8192, [])


def test_a_budget_beyond_the_memory_is_used_with_a_warning():
    plan, (warning,) = planned(free=2 * GIB, kv_cache_budget=RESERVE[2] + 5000 * BLOCK)
    assert (plan.blocks, warning["event"]) == (5000, "kv_budget_exceeds_memory")


def test_float32_doubles_the_blocks_and_the_weights():
    half, full = planned()[0], planned(dtype="float32")[0]
    assert (half.precision.dtype, full.precision.dtype, full.layout.block_bytes) == ("bfloat16", "float32", 2 * BLOCK)
    assert full.parts[0].bytes == 2 * half.parts[0].bytes - 4 * NORMS


def test_the_context_is_capped_to_the_pool_and_the_warning_names_a_budget_that_is_enough():
    plan, (warning,) = planned(kv_cache_budget=RESERVE[2] + 10 * BLOCK, max_model_len=1000)
    assert (warning["event"], warning["requested"]) == ("max_model_len_capped", 1000)
    assert warning["max_model_len"] == plan.max_model_len == 320
    enough = warning["needed_budget_bytes"]
    assert planned(kv_cache_budget=enough - 1, max_model_len=1000)[0].max_model_len == 992
    plan, warnings = planned(kv_cache_budget=enough, max_model_len=1000)
    assert (plan.max_model_len, warnings) == (1000, [])


def test_a_length_beyond_the_models_context_stops_the_start():
    assert planned(max_model_len=8192)[0].max_model_len == 8192
    with pytest.raises(StartupError, match=r"8193.*8192"):
        planned(max_model_len=8193)


@pytest.mark.parametrize(("setting", "slab"), [(None, 364), ("0", 32), ("7", 7)])
def test_a_valid_slab_setting_is_used_without_a_warning(setting, slab):
    plan, warnings = planned(paged_slab_blocks=setting)
    assert (plan.slab_blocks, warnings) == (slab, [])


def test_a_typo_in_the_slab_setting_warns_with_the_size_really_used():
    plan, (warning,) = planned(paged_slab_blocks="6four")
    assert plan.cache_fields() == planned()[0].cache_fields()
    assert warning.items() >= {"event": "setting_ignored", "setting": "OCTAVO_PAGED_SLAB_BLOCKS"}.items()
    assert (warning["value"], warning["using"]) == ("6four", 364)
    assert "364 blocks" in warning["message"]


def test_a_slab_beyond_free_memory_stops_the_start_unless_the_pool_cuts_it_short():
    assert planned(paged_slab_blocks="1000000")[0].slab_blocks == 1_000_000
    free = 2000 * BLOCK + planned()[0].memory_fields()["parts"]["weights"]
    assert planned(free=free, paged_slab_blocks="2000", kv_cache_budget="none")[0].slab_blocks == 2000
    with pytest.raises(StartupError, match="paged-slab-blocks is 2001"):
        planned(free=free, paged_slab_blocks="2001", kv_cache_budget="none")


def test_an_unbounded_pool_grows_only_while_a_margin_stays_free():
    plan, _ = planned(kv_cache_budget="none")
    assert plan.may_grow(100 * GIB, 10 * MIB, free_bytes=266 * MIB)
    assert not plan.may_grow(0, 10 * MIB, free_bytes=266 * MIB - 1)


def test_an_unbounded_pool_grows_no_further_than_the_memory_limit():
    plan, _ = planned(kv_cache_budget="none", memory_limit="2g")
    room = planned(memory_limit="2g")[0].budget.budget_bytes - RESERVE[2]
    assert plan.may_grow(room - MIB, MIB, free_bytes=16 * GIB)
    assert not plan.may_grow(room - MIB, MIB + 1, free_bytes=16 * GIB)
