"""Each folder here holds Python that leaves a marker file when it is imported."""

import json
import shutil

import pytest
from structlog.testing import capture_logs

from config.errors import StartupError
from config.settings import Settings
from engine.embedding.bodies import EncoderInput
from engine.embedding.encoder import Encoder
from engine.models.own_code import check_own_code, runs_own_code
from engine.models.parameter_count import weight_bytes
from engine.models.reading import read_spec
from server.startup import hub
from server.startup.encoders.embedding_model import read_embedding_model
from server.startup.model_set import read_models
from server.startup.tokenizer_files import load_tokenizer
from tests.e2e.live import LiveServer
from tests.engine.harness import make_engine, oracle_logprobs, random_model
from tests.server.fronts import byte_tokenizer

CONFIG = """
from transformers import LlamaConfig
class OwnConfig(LlamaConfig):
    model_type = "own"
"""
MODEL = """
from transformers import LlamaForCausalLM
from .own_config import OwnConfig
class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        output.logits = -output.logits
        return output
"""
TOKENIZER = """
from transformers import PreTrainedTokenizerFast
class OwnTokenizer(PreTrainedTokenizerFast):
    pass
class Shouting(PreTrainedTokenizerFast):
    def encode(self, text, **options):
        return super().encode(text.upper(), **options)
"""
ENCODER = """
from transformers import BertModel
class OwnEncoder(BertModel):
    pass
"""
CLASSES = {"AutoConfig": "own_config.OwnConfig", "AutoModelForCausalLM": "own_model.OwnModel"}


def change(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def ran(folder):
    return {path.stem for path in folder.glob("*.ran")}


def own_tokenizer(folder, name):
    classes = {"AutoTokenizer": [None, f"own_tokenizer.{name}"]}
    change(folder / "tokenizer_config.json", tokenizer_class=name, auto_map=classes)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    byte_tokenizer().pretrained.save_pretrained(folder)
    return folder, random_model(folder, vocab_size=258)


@pytest.fixture
def folder(plain, tmp_path, monkeypatch):
    from transformers import dynamic_module_utils

    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = shutil.copytree(plain[0], tmp_path / tmp_path.name)
    (folder / "custom_generate").mkdir()
    sources = {"own_config": CONFIG, "own_model": MODEL, "own_tokenizer": TOKENIZER, "own_encoder": ENCODER}
    for name, source in (sources | {"custom_generate/generate": "def generate(): pass"}).items():
        marker = folder / f"{name.rpartition('/')[2]}.ran"
        (folder / f"{name}.py").write_text(f"open({str(marker)!r}, 'w').close()\n{source}")
    return folder


def test_a_model_that_needs_its_own_code_is_refused_with_the_flag_and_nothing_runs(folder):
    change(folder / "config.json", model_type="own", auto_map=CLASSES)
    own_tokenizer(folder, "OwnTokenizer")
    for load in read_spec, load_tokenizer:
        with pytest.raises(StartupError, match="--trust-remote-code"):
            load(folder)
    assert not ran(folder)


def read(folder, **settings):
    return read_models(Settings(**{"model": str(folder)} | settings), serving=False)


def test_a_known_family_with_another_class_is_refused_until_the_operator_chooses(folder, plain):
    change(folder / "config.json", auto_map=CLASSES)
    for settings in {}, {"model": str(plain[0]), "speculative": str(folder)}:
        with pytest.raises(StartupError, match=r"the class OwnModel.*--trust-remote-code.*--ignore-remote-code"):
            read(folder, **settings)
    with capture_logs() as events:
        assert read(folder, ignore_remote_code=True).target.spec.generic is None
    assert [event["event"] for event in events] == ["own_code_ignored"]
    assert not ran(folder)


def test_an_own_class_counts_under_any_auto_class_if_the_weights_were_saved_from_it(folder):
    change(folder / "config.json", auto_map={"AutoModel": "own_model.OwnModel"})
    read(folder)
    change(folder / "config.json", architectures=["OwnModel"])
    with pytest.raises(StartupError, match="the class OwnModel"):
        read(folder)


def test_a_type_that_transformers_lacks_has_no_family_to_be_served_as(folder):
    change(folder / "config.json", model_type="own", auto_map=CLASSES)
    with pytest.raises(StartupError, match="only with --trust-remote-code"):
        read(folder, ignore_remote_code=True)


@pytest.mark.parametrize(
    ("model_type", "own"),
    [
        ("phimoe", "modeling_phimoe.PhiMoEForCausalLM"),
        ("kimi_k25", "modeling_kimi_k25.KimiK25ForConditionalGeneration"),
        ("exaone", "modeling_exaone.ExaoneForCausalLM"),
        ("kimi_k2", "modeling_deepseek.DeepseekV3ForCausalLM"),
        ("nemotron_h", "modeling_nemotron_h.NemotronHForCausalLM"),
    ],
)
def test_published_code_that_transformers_has_taken_in_needs_no_choice(tmp_path, model_type, own):
    config = {"model_type": model_type, "auto_map": {"AutoModelForCausalLM": own}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    check_own_code(tmp_path, trust=False, ignore=False)
    assert not runs_own_code(tmp_path, trust=True)


def test_a_known_family_loads_without_its_code_on_the_generic_path_too(folder):
    change(folder / "config.json", auto_map=CLASSES, hidden_act="relu")
    with capture_logs() as events:
        read(folder, ignore_remote_code=True)
        make_engine(folder)
    assert {"own_code_ignored", "slower_path"} <= {event["event"] for event in events}
    assert not ran(folder)


def test_code_that_transformers_has_taken_in_keeps_the_tuned_path_even_when_trusted(folder):
    change(folder / "config.json", auto_map={"AutoModelForCausalLM": "own_model.LlamaForCausalLM"})
    assert read_spec(folder, trust=True).generic is None
    assert not ran(folder)


def test_a_trusted_model_is_served_by_its_own_config_tokenizer_and_model(folder, plain, tmp_path):
    change(folder / "config.json", model_type="own", auto_map=CLASSES)
    own_tokenizer(folder, "OwnTokenizer")
    with LiveServer(folder, ["--trust-remote-code"], {"HF_MODULES_CACHE": str(tmp_path / "modules")}) as server:
        reply = server.post("/v1/completions", prompt=[5, 6, 7], max_tokens=1, temperature=0, logprobs=0)
        assert server.http.get("/tokenizer_info").json()["tokenizer_class"] == "OwnTokenizer"
    negated = (-oracle_logprobs(plain[1], [5, 6, 7])[-1]).log_softmax(-1)
    assert reply["choices"][0]["logprobs"]["token_logprobs"] == pytest.approx([negated.max().item()], abs=2e-3)
    assert ran(folder) == {"own_config", "own_model", "own_tokenizer"}


def test_trusted_code_that_cannot_be_honoured_is_refused_with_the_reason(folder):
    change(folder / "config.json", model_type="own", auto_map={"AutoConfig": CLASSES["AutoConfig"]})
    with pytest.raises(StartupError, match="no causal language model"):
        read_spec(folder, trust=True)
    change(folder / "config.json", auto_map=CLASSES)
    (folder / "own_model.py").write_text("import absent_package")
    with pytest.raises(StartupError, match=r"cannot be imported.*absent_package"):
        count_weights(folder)
    own_tokenizer(folder, "Shouting")
    with pytest.raises(StartupError, match="Shouting tokenizes in Python"):
        load_tokenizer(folder, trust=True)


def count_weights(folder):
    spec = read_spec(folder, trust=True)
    return weight_bytes(spec, spec.resolve_precision(Settings()))


def test_an_embedding_models_code_runs_only_when_trusted(folder):
    from transformers import BertConfig, BertModel

    backend = make_engine(folder).backend
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    BertModel(BertConfig(vocab_size=258, **sizes)).save_pretrained(folder)
    change(folder / "config.json", auto_map={"AutoModel": "own_encoder.OwnEncoder"})
    parts = [("Transformer", ""), ("Pooling", "pool")]
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in parts]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "pool").mkdir()
    (folder / "pool/config.json").write_text("{}")
    with pytest.raises(StartupError, match="--trust-remote-code"):
        read_embedding_model(hub.ModelFiles("own", folder), trust=False)
    assert read(folder, ignore_remote_code=True).specs[0].bert
    assert not ran(folder)
    model = read_embedding_model(hub.ModelFiles("own", folder), trust=True)
    assert len(Encoder(model.spec, backend).encode([EncoderInput([1, 2])])[0]) == 32 * 4
    assert ran(folder) == {"own_encoder"}


def test_a_reranker_with_a_classifier_of_its_own_is_refused_until_the_operator_chooses(folder):
    classes = {"AutoModelForSequenceClassification": "own_model.OwnForSequenceClassification"}
    change(folder / "config.json", architectures=["OwnForSequenceClassification"], num_labels=1, auto_map=classes)
    with pytest.raises(StartupError, match="the class OwnForSequenceClassification"):
        read(folder)
    assert read(folder, ignore_remote_code=True).specs[0].role == "reranker"
    assert not ran(folder)


def test_python_is_fetched_only_when_asked_for_with_the_modules_that_it_imports(folder, monkeypatch):
    asked = []
    monkeypatch.setattr(hub.ModelFiles, "fetch", lambda _, files: asked.extend(files))
    change(folder / "config.json", auto_map={"AutoModelForCausalLM": "own_model.OwnModel", "AutoModel": "a/b--c.D"})
    hub.fetch_model(str(folder), weights=True)
    assert asked == ["model.safetensors"]
    asked.clear()
    hub.ModelFiles("own", folder).fetch_code()
    assert asked == ["own_model.py", "own_config.py"]


def test_the_modules_that_own_code_imports_are_found_however_the_import_is_written(tmp_path, monkeypatch):
    classes = {"AutoModel": "main.Model", "AutoTokenizer": [None, "words.Fast"], "AutoConfig": "a/b--other.Config"}
    (tmp_path / "config.json").write_text(json.dumps({"auto_map": classes}))
    source = '"""\nfrom .quoted import x\n"""\nfrom . import (one,\n two as t)\ndef f():\n from .three import x'
    (tmp_path / "main.py").write_text(source)
    (tmp_path / "one.py").write_text("from .main import f")
    (tmp_path / "two.py").write_text("not Python at all")
    asked = []
    monkeypatch.setattr(hub.ModelFiles, "fetch", lambda _, files: asked.extend(files))
    hub.ModelFiles("own", tmp_path).fetch_code()
    assert sorted(asked) == ["main.py", "one.py", "three.py", "two.py", "words.py"]
