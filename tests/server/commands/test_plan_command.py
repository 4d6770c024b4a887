import json
import subprocess

import pytest

from config.errors import StartupError
from tests.e2e.live import OCTAVO, clean_environment
from tests.server.commands.plans import BLOCK, RESERVE, printed


@pytest.fixture
def model(tmp_path):
    """A folder with a config and no weights."""
    config = {
        "model_type": "llama",
        "dtype": "bfloat16",
        "num_hidden_layers": 2,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 320,
    }
    folder = tmp_path / "[bold]model"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def test_the_json_tells_how_many_tokens_and_sequences_fit(capsys, model):
    report = json.loads(printed(capsys, model, True, kv_cache_budget=RESERVE + 25 * BLOCK))
    expected = {"reserve_bytes": RESERVE, "block_bytes": BLOCK, "blocks": 25, "tokens": 800, "sequences": 2}
    assert report.items() >= expected.items()
    assert report["groups"] == [{"kind": "full attention", "layers": 2, "padding_bytes": 0}]


@pytest.mark.parametrize(
    ("budget", "rows"),
    [
        (RESERVE + 25 * BLOCK, ["blocks 400.0 KiB 25 blocks", "context 320 tokens", "tokens 800", "sequences 2 at"]),
        (RESERVE + BLOCK, ["context 32 tokens, capped from 320", "slab 16.0 KiB 1 block, derived"]),
        (1, ["budget 1 B as set, which is zero blocks", "blocks unbounded"]),
        ("none", ["budget none", "tokens unbounded"]),
    ],
)
def test_the_table_tells_where_the_memory_goes(capsys, model, budget, rows):
    text = " ".join(printed(capsys, model, False, kv_cache_budget=budget).split())
    for row in [f"{model} in bfloat16 on 2 threads", "weights", "reserve 17.0 KiB", *rows]:
        assert row in text


def test_the_command_prints_json_alone_and_warns_on_standard_error(model, tmp_path):
    result = subprocess.run(
        [*OCTAVO, "plan", model, "--json", "--kv-cache-budget", "1", "--log-format", "json"],
        env=clean_environment({"OCTAVO_PAGED_SLAB_BLOCKS": "6four"}),
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    zero, ignored = [json.loads(line) for line in result.stderr.splitlines()]
    assert (zero["event"], report["directive"], report["blocks"]) == ("kv_budget_zero_blocks", "bytes", None)
    assert (ignored["event"], ignored["using"]) == ("setting_ignored", report["slab_blocks"])


def test_what_the_back_end_lacks_is_refused_as_when_serving(capsys, model):
    with pytest.raises(StartupError, match="The reference back end lacks quantizing as it loads"):
        printed(capsys, model, True, kernels="reference", quantization="int8")
