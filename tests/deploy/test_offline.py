"""Starting beside a hub that takes connections and never answers."""

import select
import socket
import subprocess
import sys

import pytest

from server.startup.hub import fetch_model
from tests.e2e.live import MODEL, LiveServer, clean_environment

FETCH = """
import sys
from server.startup.hub import find_files
find_files("acme/model", weights=True, tokenizer=True).fetch(sys.argv[1:])
"""
COMMIT = "1" * 40


@pytest.fixture
def hub():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


def variables(hub):
    return {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}", "no_proxy": "127.0.0.1", "HF_HUB_OFFLINE": "0"}


def was_called(hub):
    return bool(select.select([hub], [], [], 0)[0])


def fetch(hub, cache, *files):
    env = clean_environment(variables(hub) | {"HF_HUB_CACHE": str(cache), "HF_HUB_ETAG_TIMEOUT": "1"})
    return subprocess.run([sys.executable, "-c", FETCH, *files], env=env, capture_output=True, text=True, timeout=120)


def test_a_cached_model_is_served_without_calling_the_hub(hub):
    fetch_model(MODEL, weights=True)
    with LiveServer(env=variables(hub)) as server:
        server.post("/v1/completions", prompt="One", max_tokens=1)
    assert not was_called(hub)


def test_a_file_that_the_cached_listing_lacks_is_not_asked_for(hub, tmp_path):
    """As after `hf download`, which leaves no record of each absent file."""
    from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache

    model, names = tmp_path / "models--acme--model", ["config.json", "tokenizer.json", "model.safetensors"]
    for name, text in {"refs/main": COMMIT, **{f"snapshots/{COMMIT}/{name}": "{}" for name in names}}.items():
        (model / name).parent.mkdir(parents=True, exist_ok=True)
        (model / name).write_text(text)
    write_tree_cache(str(model), COMMIT, {name: TreeCacheEntry(size=2, blob_id=COMMIT) for name in names})
    done = fetch(hub, tmp_path, "sentence_bert_config.json")
    assert done.returncode == 0 and not was_called(hub), done.stderr


def test_a_model_that_is_not_cached_gets_an_error_rather_than_a_wait_without_end(hub, tmp_path):
    assert "cannot be reached" in fetch(hub, tmp_path).stderr
    assert was_called(hub)
