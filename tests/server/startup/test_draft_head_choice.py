"""Whether a model's MTP head is used, and what the plan and the log then say."""

import json
import shutil

import pytest
from structlog.testing import capture_logs

from config.errors import StartupError
from config.settings import Settings
from server.commands.plan import run_plan
from server.startup.model_set import ModelSet
from tests.e2e.live import LiveServer
from tests.engine.draft_heads import QwenOracle
from tests.engine.families import edit_config, edit_weights
from tests.engine.gguf_files import source_model, write_gguf
from tests.engine.harness import random_model
from tests.server.fronts import byte_tokenizer
from tests.server.stand_in_hub import StandInHub


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    oracle = QwenOracle(folder, model=source_model(folder, "qwen3_5"))
    byte_tokenizer().pretrained.save_pretrained(folder)
    return folder, oracle


@pytest.fixture
def model(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "model")


def behead(folder):
    edit_weights(folder, lambda weights: {name: each for name, each in weights.items() if "mtp" not in name})


def started(model, **settings):
    """Whether the head is in use, and the lines that say why not."""
    with capture_logs() as log:
        spec = ModelSet(Settings(model=str(model), **settings), serving=True).fetch().generator.spec
    return spec.drafts_itself, [line["message"] for line in log if line["event"] == "draft_head_missing"]


def test_only_auto_and_mtp_use_the_head(model):
    modes = ["auto", "MTP", "ngram", "off", str(model)]
    assert [started(model, speculative=mode) for mode in modes] == [(True, [])] * 2 + [(False, [])] * 3
    assert started(model) == (True, [])


def test_a_folder_that_is_named_like_a_mode_is_given_by_its_path(model, monkeypatch):
    monkeypatch.chdir(model.rename(model.with_name("mtp")).parent)
    generator = ModelSet(Settings(model="./mtp", speculative="./mtp"), serving=True).fetch().generator
    assert generator.draft and not generator.spec.drafts_itself and not generator.draft.spec.drafts_itself


def test_a_head_that_is_announced_and_absent_gets_one_line_or_with_mtp_an_error(model):
    behead(model)
    used, [line] = started(model)
    assert not used and "n-grams alone" in line and "mtp.fc.weight" in line
    with pytest.raises(StartupError, match=r"speculative is mtp, but .* no mtp\.fc\.weight"):
        started(model, speculative="mtp")


def test_the_tensors_decide_where_the_config_says_nothing(model):
    edit_config(model, lambda config: config | {"mtp_num_hidden_layers": 0})
    assert started(model) == (True, [])
    behead(model)
    assert started(model) == (False, [])


def test_mtp_is_refused_for_a_family_without_a_head(model):
    random_model(model)
    with pytest.raises(StartupError, match="speculative is mtp, but the model has no MTP head"):
        started(model, speculative="mtp")


@pytest.mark.parametrize("lost", ["blk.2.nextn.eh_proj.weight", "blk.2.ffn_up.weight"])
def test_a_gguf_with_a_damaged_head_is_served_without_it(original, tmp_path, lost):
    metadata, tensors = original[1].as_gguf()
    tensors["blk.2.nextn.embed_tokens.weight"] = tensors["token_embd.weight"]  # some files repeat it
    assert started(write_gguf(tmp_path / "whole.gguf", metadata, tensors, "Q8_0")[0]) == (True, [])
    del tensors[lost]
    used, [line] = started(write_gguf(tmp_path / "damaged.gguf", metadata, tensors, "Q8_0")[0])
    assert not used and lost in line


def test_the_plan_counts_the_heads_weights_and_cache_from_the_config_alone(model, original, capsys):
    (model / "model.safetensors").unlink()
    plans = []
    for speculative in ("auto", "ngram"):
        with capture_logs():
            run_plan(Settings(model=str(model), device="cpu", speculative=speculative), as_json=True)
        plans.append(json.loads(capsys.readouterr().out))
    own = sum(parameter.nbytes for parameter in original[1].head.layers.parameters())
    assert plans[0]["parts"]["MTP head weights"] == pytest.approx(own, rel=0.005)
    assert "MTP head weights" not in plans[1]["parts"]
    assert [sum(group["layers"] for group in plan["groups"]) for plan in plans] == [4, 2]


def test_a_server_finds_a_head_that_only_its_download_shows_and_drafts_with_it(model, tmp_path):
    edit_config(model, lambda config: config | {"mtp_num_hidden_layers": 0})
    with StandInHub(tmp_path / "home") as hub:
        hub.publish("acme/model", model)
        server = LiveServer("acme/model", ["--threads", 1, "--speculative-tokens", 1])
        server._env = hub.env
        with server:
            assert [event["ngrams"] for event in server.events("draft_head_ready")] == [True]
            server.post("/v1/completions", prompt="a", max_tokens=3, ignore_eos=True, logit_bias={"7": 100})
            assert server.stats()["accepted_draft_tokens"] == 1
