"""A config that names no dtype follows the model's tensors."""

import json
import subprocess

import pytest
import torch
from safetensors.torch import save_file
from structlog.testing import capture_logs

from config.settings import Settings
from engine.models.checkpoints.stored_dtype import dtype_in_folder
from engine.models.reading import read_spec
from server.startup.model_set import ModelSet
from tests.e2e.live import OCTAVO, PATIENCE
from tests.engine.families import edit_config
from tests.engine.harness import random_model
from tests.server.fronts import byte_tokenizer
from tests.server.stand_in_hub import StandInHub

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def unnamed(folder, dtype, family="llama", **config):
    random_model(folder, family, dtype=dtype, shard="40KB", **{"vocab_size": 258} | config)
    byte_tokenizer().pretrained.save_pretrained(folder)
    edit_config(folder, lambda config: {key: value for key, value in config.items() if key != "dtype"})
    return folder


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_the_tensors_decide_unless_the_config_does(tmp_path, dtype):
    assert read_spec(unnamed(tmp_path, getattr(torch, dtype))).dtype == dtype
    edit_config(tmp_path, lambda config: config | {"torch_dtype": "float16"})
    assert read_spec(tmp_path).dtype == "float16"


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        ({"norm.weight": ((5000,), F32), "a.weight_scale_inv": ((100, 100), F32)}, "bfloat16"),
        ({"router.weight": ((1, 100), F32)}, "bfloat16"),
        ({"router.weight": ((2, 100), F32)}, "float32"),
        ({"b.weight": ((100, 100), F16)}, "float32"),
        ({"router.weight": ((20, 100), F32), "b.weight": ((2000, 1000), torch.float8_e4m3fn)}, "bfloat16"),
    ],
)
def test_only_matrices_have_a_say_and_two_common_types_make_float32(tmp_path, others, expected):
    tensors = {"table.weight": ((100, 100), BF16)} | others
    zeros = {name: torch.zeros(shape, dtype=dtype) for name, (shape, dtype) in tensors.items()}
    save_file(zeros, tmp_path / "model.safetensors")
    assert dtype_in_folder(tmp_path) == expected


def test_a_draft_and_an_encoder_each_follow_their_own_tensors(tmp_path):
    model, draft = unnamed(tmp_path / "model", F32), unnamed(tmp_path / "draft", F16)
    reranker = unnamed(tmp_path / "reranker", BF16, "qwen3", num_labels=1)
    edit_config(reranker, lambda config: config | {"architectures": ["Qwen3ForSequenceClassification"]})
    models = ModelSet(Settings(model=str(model), speculative=str(draft), reranker_model=str(reranker)), serving=True)
    [encoder] = models.encoders.specs
    assert [spec.dtype for spec in (*models.decoders, encoder.decoder)] == ["float32", "float16", "bfloat16"]


def test_a_plan_reads_the_headers_on_the_hub_and_downloads_no_weights(tmp_path):
    with StandInHub(tmp_path / "home") as hub:
        hub.publish("acme/model", unnamed(tmp_path / "model", F16))
        command = [*OCTAVO, "plan", "acme/model", "--json"]
        done = subprocess.run(command, env=hub.env, cwd="/", capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["dtype"] == "float16" and not hub.weights_downloaded


def test_a_plan_from_a_config_alone_says_what_it_assumes(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt_oss"} | sizes))
    byte_tokenizer().pretrained.save_pretrained(tmp_path)
    with capture_logs() as events:
        assert ModelSet(Settings(model=str(tmp_path)), serving=False).target.spec.dtype == "bfloat16"
    assert "dtype_assumed" in [event["event"] for event in events]
