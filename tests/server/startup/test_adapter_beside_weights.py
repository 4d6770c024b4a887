"""A folder that holds both a model and an adapter is what transformers makes of it."""

import json
import shutil

import pytest
import torch

from config.errors import StartupError
from config.settings import Settings
from server.startup.model_set import ModelSet, read_models
from tests.e2e.live import LiveServer
from tests.engine.adapters import save_adapter
from tests.engine.families import edit_config
from tests.engine.harness import load_oracle, oracle_logprobs, random_model
from tests.server.fronts import byte_tokenizer
from tests.server.startup.encoder_models import save_model

TOKENS = [5, 60, 7, 80, 9, 100, 11, 120]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Its folder, and the model without the adapter."""
    base = random_model(folder := tmp_path_factory.mktemp("both"), vocab_size=258, num_hidden_layers=1)
    byte_tokenizer().pretrained.save_pretrained(folder)
    base.name_or_path = "/where/it/was/trained"
    save_adapter(base, folder)
    return folder, base


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "both")


def scores(model):
    return oracle_logprobs(model, TOKENS)[torch.arange(len(TOKENS) - 1), TOKENS[1:]].tolist()


def test_the_adapter_is_applied_as_in_transformers(original):
    folder, base = original
    with LiveServer(folder, ["--dtype", "float32", "--threads", 1]) as server:
        reply = server.post("/v1/completions", prompt=TOKENS, echo=True, logprobs=0, max_tokens=0)
    expected = scores(load_oracle(folder))
    assert reply["choices"][0]["logprobs"]["token_logprobs"][1:] == pytest.approx(expected, abs=0.002)
    assert expected != pytest.approx(scores(base), abs=0.1)


def test_naming_the_folder_as_an_adapter_leaves_the_models_name_to_the_base(folder):
    models = ModelSet(Settings(model=str(folder), lora_modules=[f"tuned={folder}"]), serving=True)
    assert models.base_name is None and [adapter.name for adapter in models.target.spec.adapters] == ["tuned"]


def test_an_adapter_that_cannot_be_applied_stops_the_start(folder):
    edit_config(folder, lambda config: config | {"hidden_act": "relu"})
    with pytest.raises(StartupError, match=r"only on the tuned path.*take adapter_config\.json out"):
        read_models(Settings(model=str(folder)), serving=True)


def test_an_adapter_cannot_go_on_a_base_that_has_its_own(original, tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(original[0])}))
    with pytest.raises(StartupError, match="an adapter of its own"):
        read_models(Settings(model=str(tmp_path)), serving=True)


def test_an_embedding_model_is_not_served_without_its_adapter(folder, tmp_path):
    save_model(encoder := tmp_path / "encoder")
    shutil.copy(folder / "adapter_config.json", encoder)
    with pytest.raises(StartupError, match="An adapter lies beside its weights"):
        read_models(Settings(model=str(encoder)), serving=True)


def test_granite_speechs_adapter_is_only_for_audio(folder):
    edit_config(folder, lambda text: {"model_type": "granite_speech", "text_config": text})
    assert ModelSet(Settings(model=str(folder)), serving=True).target.spec.adapters == ()
