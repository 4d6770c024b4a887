"""The budget and the slabs as a running server shows them. A start is slow, so each server stands for several cases."""

import pytest

from tests.e2e.live import LiveServer

READY_FIELDS = ["directive", "budget_bytes", "reserve_bytes", "block_bytes", "block_tokens", "blocks", "slab_blocks"]
READY_FIELDS += ["state_bytes"]
DERIVED_SLAB = 364  # the model's blocks of 720 KiB in 256 MiB


@pytest.fixture(scope="module")
def tiny_budget():
    with LiveServer(flags=["--kv-cache-budget", "1"], env={"OCTAVO_PAGED_SLAB_BLOCKS": "2"}) as live:
        yield live


@pytest.fixture(scope="module")
def no_room():
    with LiveServer(flags=["--memory-limit", "100MiB"], env={"OCTAVO_PAGED_SLAB_BLOCKS": "6four"}) as live:
        yield live


@pytest.fixture(scope="module")
def small_pool_in_a_crowded_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("crowded")
    for name in "config", "server", "engine", "cache":
        (folder / f"{name}.py").write_text(f"raise SystemExit('imported the wrong {name}.py')")
    (folder / ".env").write_text("PORT=1\nOCTAVO_KV_CACHE_BUDGET=3MiB\nOCTAVO_PAGED_SLAB_BLOCKS=0\n")
    with LiveServer(flags=["--threads", "2"], cwd=folder) as live:
        yield live


def complete(server, prompt_tokens):
    prompt = list(range(1000, 1000 + prompt_tokens))
    reply = server.post("/v1/completions", model=server.model, prompt=prompt, max_tokens=4, ignore_eos=True)
    assert reply["usage"]["completion_tokens"] == 4


def pool(server):
    """The server's statistics, which must agree with what it logged."""
    logged, stats = server.wait_for("kv_cache_ready"), server.stats()
    assert {name: stats[name] for name in READY_FIELDS} == {name: logged[name] for name in READY_FIELDS}
    return stats


def test_a_budget_of_one_byte_warns_once_with_three_figures_and_then_serves(tiny_budget):
    complete(tiny_budget, 8)
    stats = pool(tiny_budget)
    (warning,) = tiny_budget.events("kv_budget_zero_blocks")
    assert (warning["level"], warning["directive"], stats["blocks"]) == ("warning", "bytes", None)
    assert (warning["budget_bytes"], warning["reserve_bytes"]) == (1, stats["reserve_bytes"])
    assert warning["minimum_budget_bytes"] == stats["reserve_bytes"] + stats["block_bytes"]


def test_a_model_that_leaves_no_room_warns_once_without_the_reserve_and_then_serves(no_room):
    complete(no_room, 8)
    (warning,) = no_room.events("kv_budget_zero_blocks")
    assert (warning["level"], warning["directive"], pool(no_room)["blocks"]) == ("warning", "auto", None)
    assert warning["model_bytes"] > warning["available_bytes"] == 104_857_600
    assert "reserve" not in str(warning)


def test_an_unset_slab_size_is_derived(server):
    assert (pool(server)["slab_blocks"], server.events("setting_ignored")) == (DERIVED_SLAB, [])


def test_a_slab_size_of_zero_is_32_blocks(small_pool_in_a_crowded_folder):
    server = small_pool_in_a_crowded_folder
    assert (pool(server)["slab_blocks"], server.events("setting_ignored")) == (32, [])


def test_a_numeric_slab_size_is_the_step_in_which_the_pool_grows(tiny_budget):
    complete(tiny_budget, 170)  # six blocks
    stats = pool(tiny_budget)
    assert (stats["slab_blocks"], stats["slabs"], tiny_budget.events("setting_ignored")) == (2, 3, [])


def test_a_typo_in_the_slab_size_warns_once_with_the_size_that_the_pool_has(no_room):
    assert pool(no_room)["slab_blocks"] == DERIVED_SLAB
    (warning,) = no_room.events("setting_ignored")
    assert (warning["setting"], warning["value"]) == ("OCTAVO_PAGED_SLAB_BLOCKS", "6four")
    assert warning["using"] == DERIVED_SLAB


def test_a_small_pool_caps_the_context_that_is_advertised_and_enforced(small_pool_in_a_crowded_folder):
    server = small_pool_in_a_crowded_folder
    assert pool(server)["blocks"] == 4
    assert server.wait_for("max_model_len_capped")["max_model_len"] == 128
    assert server.http.get("/v1/models").json()["data"][0]["max_model_len"] == 128
    complete(server, 124)
    refused = server.http.post("/v1/completions", json={"model": server.model, "prompt": [1000] * 129})
    assert refused.status_code == 400


def test_the_server_runs_beside_somebody_elses_config_and_server_modules(small_pool_in_a_crowded_folder):
    complete(small_pool_in_a_crowded_folder, 8)
