"""Caches that other programs have filled in part, each started offline, then online, and then once more."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.engine.adapters import save_adapter
from tests.engine.families import edit_config
from tests.engine.harness import random_model
from tests.server.fronts import byte_tokenizer
from tests.server.stand_in_hub import StandInHub
from tests.server.startup.encoder_models import save_model

# The hub's client reads its variables once, on import, so each round has a process of its own.
FILL = """
import json, sys
from huggingface_hub import hf_hub_download, list_repo_files, snapshot_download
for name, (listed, left_out) in json.loads(sys.argv[1]).items():
    if listed:  # as `hf download --exclude` does
        snapshot_download(name, ignore_patterns=left_out)
    else:  # as transformers does
        for file in set(list_repo_files(name)) - set(left_out):
            hf_hub_download(name, file)
"""
START = """
import json, sys
from server.startup.transformers_import import prepare_transformers
prepare_transformers(with_torch=False)
from config.errors import StartupError
from config.settings import Settings
from server.startup.model_set import ModelSet, read_models
found = {}
for name in sys.argv[1:]:
    try:
        models = read_models(Settings(model=name), serving=True)
        start = models.fetch()
        if isinstance(models, ModelSet):
            templates = models.tokenizer.pretrained.chat_template
            files = models.target.files
            found[name] = {"base": files.name, "templates": templates, "adapters": len(start.generator.spec.adapters)}
            found[name] |= {"ends": (files.folder / "generation_config.json").is_file(), "commit": files.folder.name}
        else:
            found[name] = {"poolings": len(models.specs[0].poolings)}
    except StartupError as error:
        found[name] = str(error)
print(json.dumps(found))
"""
TEMPLATES = {"default": "{{ messages }}", "tool_use": "{{ tools }}"}
# For each repository: what it holds, whether the cache has its list of files, and the file that the cache lacks.
CASES = {
    "whole": ("model", True, None),
    "whole-unlisted": ("model", False, None),
    "no-merges": ("model", True, "merges.txt"),
    "no-template": ("model", True, "chat_template.jinja"),
    "no-template-unlisted": ("model", False, "chat_template.jinja"),
    "no-second-template": ("model", True, "additional_chat_templates/tool_use.jinja"),
    "no-ends": ("model", True, "generation_config.json"),
    "no-ends-unlisted": ("model", False, "generation_config.json"),
    "no-tokenizer-config": ("model", True, "tokenizer_config.json"),
    "no-weights": ("model", True, "model.safetensors"),
    "adapter": ("adapter", True, None),
    "no-adapter-weights": ("adapter", True, "adapter_model.safetensors"),
    "no-adapter-beside": ("both", True, "adapter_config.json"),
    "encoder-unlisted": ("encoder", False, None),
    "no-modules-unlisted": ("encoder", False, "modules.json"),
    "no-pooling": ("encoder", True, "1_Pooling/config.json"),
}
WHOLE = [case for case, (_, _, lacking) in CASES.items() if lacking in (None, "merges.txt")]


def run(env, script, *words):
    done = subprocess.run([sys.executable, "-c", script, *words], env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def start_each(env):
    found = json.loads(run(env, START, *(f"acme/{case}" for case in CASES)).splitlines()[-1])
    return {name.removeprefix("acme/"): result for name, result in found.items()}


@pytest.fixture(scope="module")
def rounds(tmp_path_factory):
    root = tmp_path_factory.mktemp("partial")
    base = random_model(root / "model", vocab_size=258, num_hidden_layers=1)
    byte_tokenizer(chat_template=TEMPLATES).pretrained.save_pretrained(root / "model")
    (root / "model/merges.txt").write_text("unneeded beside a tokenizer.json")
    taken_in = {"AutoModelForCausalLM": "modeling.LlamaForCausalLM"}  # never fetched, and so never lacking
    edit_config(root / "model", lambda config: config | {"auto_map": taken_in})
    base.name_or_path = str(root / "model")
    save_adapter(base, root / "adapter")
    config = root / "adapter/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": "acme/whole"}))
    shutil.copytree(root / "adapter", shutil.copytree(root / "model", root / "both"), dirs_exist_ok=True)
    save_model(root / "encoder")
    with StandInHub(root / "home") as hub:
        commits = {case: hub.publish(f"acme/{case}", root / kind) for case, (kind, _, _) in CASES.items()}
        wanted = {f"acme/{case}": (listed, [lacking or "none"]) for case, (_, listed, lacking) in CASES.items()}
        run(hub.env, FILL, json.dumps(wanted))
        for moved in ("acme/whole-unlisted", "acme/no-template"):
            hub.publish(moved, root / "model")
        offline, online = start_each(hub.env | {"HF_HUB_OFFLINE": "1"}), start_each(hub.env)
        hub.asked.clear()
        again = start_each(hub.env)
    return SimpleNamespace(commits=commits, offline=offline, online=online, again=again, asked_again=hub.asked)


@pytest.mark.parametrize("case", [case for case in CASES if case not in WHOLE])
def test_offline_a_cache_that_lacks_a_file_is_refused_with_its_name(rounds, case):
    assert f"The cache lacks {CASES[case][2]}" in rounds.offline[case] and "HF_HUB_OFFLINE" in rounds.offline[case]


@pytest.mark.parametrize("case", WHOLE)
def test_offline_a_cache_with_all_that_is_needed_is_served(rounds, case):
    assert isinstance(rounds.offline[case], dict) and rounds.offline[case] == rounds.online[case]


@pytest.mark.parametrize("case", CASES)
def test_online_a_cache_is_completed(rounds, case):
    found, kind = rounds.online[case], CASES[case][0]
    if kind == "encoder":
        assert found == {"poolings": 6}
    else:
        assert (found["templates"], found["ends"]) == (TEMPLATES, True)
        assert found["adapters"] == (0 if kind == "model" else 1)


@pytest.mark.parametrize("case", ["whole-unlisted", "no-template"])
def test_cached_weights_keep_their_commit_when_the_branch_has_moved(rounds, case):
    assert rounds.online[case]["commit"] == rounds.commits[case]


def test_a_repositorys_adapter_goes_on_the_base_that_it_names_and_not_on_weights_it_may_be_merged_into(rounds):
    assert rounds.online["no-adapter-beside"]["base"] == "acme/whole"


def test_a_completed_cache_costs_no_network_call(rounds):
    assert rounds.again == rounds.online and rounds.asked_again == []
