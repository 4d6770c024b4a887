"""Loads a model's tokenizer, and its chat template with it."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from config.errors import StartupError
from engine.models.own_code import untrusted
from server.startup.gguf_files import GgufFiles
from server.startup.hub import own_classes
from server.text.gguf.building import build_tokenizer, word_split
from server.text.gguf.vocabulary import GgufVocabulary
from server.text.kimi_tokenizer import RANKS_FILE, build_kimi_tokenizer, is_kimis
from server.text.tokenizer import Tokenizer

_SAMPLE = "Hello, World!  It's 12345 o'clock.\n\tcafé 世界"


def load_tokenizer(folder: Path, trust: bool = False) -> Tokenizer:
    """`trust` lets the model's own tokenizer class run."""
    from transformers import AutoTokenizer

    classes = own_classes(folder / "tokenizer_config.json")
    if is_kimis(classes) and (folder / RANKS_FILE).is_file():
        return _load_kimis(folder)
    own = bool(classes)
    try:
        pretrained = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust and own)
        if trust and own:
            _check_own_class(pretrained)
        tokenizer = Tokenizer(pretrained)
    except Exception as error:  # the Rust library raises plain Exception
        if own and not trust:
            raise untrusted(f"The tokenizer in {folder}") from error
        reason = " ".join(str(error).split())
        raise StartupError(f"Cannot load the tokenizer in {folder}, which needs a tokenizer.json: {reason}") from error
    if tokenizer.size <= len(tokenizer.added):  # without its files, transformers builds an empty tokenizer
        raise StartupError(f"{folder} holds no tokenizer. It needs a tokenizer.json.")
    if not tokenizer.pretrained.chat_template and (path := folder / "chat_template.json").is_file():
        try:  # a multimodal checkpoint may keep the template with its processor
            tokenizer.pretrained.chat_template = json.loads(path.read_bytes())["chat_template"]
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise StartupError(f"Cannot read a chat template from {path}: {error!r}") from error
    return tokenizer


def _load_kimis(folder: Path) -> Tokenizer:
    try:
        config = json.loads((folder / "tokenizer_config.json").read_bytes())
        if (template := folder / "chat_template.jinja").is_file():
            config["chat_template"] = template.read_text("utf-8")
        return build_kimi_tokenizer((folder / RANKS_FILE).read_bytes(), config)
    except Exception as error:  # a field may be of any type, and the Rust library raises plain Exception
        raise StartupError(f"Cannot use the tokenizer of {folder / RANKS_FILE}: {error}.") from error


def load_gguf_tokenizer(files: GgufFiles) -> Tokenizer:
    with _explaining_gguf(files):
        return build_tokenizer(files.metadata)


def check_gguf_tokenizer(files: GgufFiles) -> None:
    """What shows without the seconds that building it can take."""
    with _explaining_gguf(files):
        word_split(GgufVocabulary(files.metadata))


@contextlib.contextmanager
def _explaining_gguf(files: GgufFiles) -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except Exception as error:  # a field may be of any type, and the Rust library raises plain Exception
        raise StartupError(
            f"Cannot use the tokenizer of {files.name}: {' '.join(str(error).split()).rstrip('.')}. "
            "Name a repository or a folder that has the model's tokenizer.json with --tokenizer."
        ) from error


def _check_own_class(pretrained: Any) -> None:
    """Only the back end that a class sets up is used from here on, so its Python must add nothing to the ids."""
    backend = getattr(pretrained, "backend_tokenizer", None)
    if backend is None or backend.encode(_SAMPLE).ids != pretrained.encode(_SAMPLE):
        raise ValueError(f"its own class {type(pretrained).__name__} tokenizes in Python, which Octavo cannot follow.")
