import json

import pytest
from structlog.testing import capture_logs

from tests.server.commands.plans import BLOCK, RESERVE, printed

STATE = 18 * BLOCK  # 4 layers of 4 matrices of 64 by 64, and 3 rows of 520 inputs, in float32: 287,104 bytes


@pytest.fixture
def model(tmp_path):
    config = {
        "model_type": "qwen3_5_text",
        "dtype": "bfloat16",
        "num_hidden_layers": 6,
        "layer_types": ["linear_attention"] * 4 + ["full_attention"] * 2,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
        "max_position_embeddings": 320,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    return str(tmp_path)


def planned(capsys, model, as_json, **settings):
    with capture_logs() as events:
        text = printed(capsys, model, as_json, speculative="off", **settings)
    return json.loads(text) if as_json else " ".join(text.split()), events


def test_what_fits_counts_a_state_for_each_sequence(capsys, model):
    report, _ = planned(capsys, model, True, kv_cache_budget=RESERVE + 57 * BLOCK)
    assert report.items() >= {"state_bytes": STATE, "blocks": 57, "tokens": 640, "sequences": 2}.items()
    text, _ = planned(capsys, model, False, kv_cache_budget=RESERVE + 57 * BLOCK)
    assert "state 288.0 KiB 18 blocks for each sequence" in text
    assert "sequences 2 at full context; at most 3 run at once" in text


def test_a_budget_one_byte_short_of_a_state_and_a_block_is_zero_blocks(capsys, model):
    least = RESERVE + STATE + BLOCK
    report, (warning,) = planned(capsys, model, True, kv_cache_budget=least - 1)
    assert (report["blocks"], warning["minimum_budget_bytes"], warning["state_bytes"]) == (None, least, STATE)
    assert "whose recurrent state takes 288.0 KiB" in warning["message"]
    report, (warning,) = planned(capsys, model, True, kv_cache_budget=least)
    assert (report["blocks"], report["max_model_len"], warning["event"]) == (19, 32, "max_model_len_capped")


def test_the_warning_for_auto_names_the_state_and_not_the_reserve(capsys, model):
    _, (warning,) = planned(capsys, model, True, memory_limit="100MiB")
    assert (warning["event"], warning["state_bytes"]) == ("kv_budget_zero_blocks", STATE)
    assert "288.0 KiB more for its recurrent state" in warning["message"]
    assert "reserve" not in str(warning)
