"""Finds a model's files: in a local folder, in the Hugging Face cache, or by downloading them."""

import json
import re
from pathlib import Path

from config.errors import StartupError

_INDEX = "model.safetensors.index.json"
_VOCABULARIES = ["tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt"]
_MODULE = re.compile(r'"(\w+)\.\w+"')  # transformers itself fetches a class of another repository: owner/name--...
_SIBLING = re.compile(r"^\s*(?:from\s+\.(\w+)\s+import|from\s+\.\s+import\s+(\w+))", re.MULTILINE)
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    _INDEX,
    *_VOCABULARIES,
]


def fetch_model(name: str, weights: bool, code: bool = False) -> Path:
    """The folder that holds the model's config and tokenizer, and its weights and its Python if asked for.

    A model that is already in the cache costs no network call.
    """
    folder = Path(name).expanduser()
    if folder.is_dir():
        folder = folder.resolve()
    elif folder.is_file():
        raise StartupError(f"{name} is a file. Give the folder that holds the model's config.json and safetensors.")
    elif name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise StartupError(f"The model folder {name} does not exist.")
    else:
        folder = _from_hub(name, weights)
    if not (folder / "config.json").is_file():
        raise StartupError(f"{name} has no config.json, so it is not a model in the transformers format.")
    if weights and (missing := _missing_weights(folder)):
        if (folder / _INDEX).is_file():
            raise StartupError(f"{name} lacks {missing[0]}, which its {_INDEX} lists.")
        raise StartupError(f"{name} has no model.safetensors. Octavo reads only safetensors weights.")
    if code:
        _fetch_code(name, folder)
    return folder


def fetch_files(name: str, folder: Path, files: list[str]) -> None:
    """Adds to a hub model's folder those of the files that the model has."""
    if Path(name).expanduser().is_dir():
        return
    from huggingface_hub import try_to_load_from_cache

    for file in files:
        # The cache also knows the files that were asked for and are absent.
        if try_to_load_from_cache(name, file, revision=folder.name) is None and _may_have(name, folder.name, file):
            from server.download import download_weights

            download_weights(name, folder.name, [file])


def stored_bytes(name: str, folder: Path, file: str) -> int:
    """A file's size, whether it has been downloaded or not."""
    if (folder / file).is_file() or Path(name).expanduser().is_dir():
        return (folder / file).stat().st_size
    from server.download import remote_bytes

    return remote_bytes(name, folder.name, file)


def weight_files(folder: Path) -> list[str]:
    names = ["model.safetensors"]
    if (index := folder / _INDEX).is_file():
        try:
            names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise StartupError(f"{index} is not a valid safetensors index.") from error
    return names


def own_classes(path: Path) -> object:
    """The auto_map of a config file. Whatever else is wrong with the file, the code that loads it says."""
    try:
        return json.loads(path.read_bytes()).get("auto_map")
    except (OSError, ValueError, AttributeError):
        return None


def _fetch_code(name: str, folder: Path) -> None:
    """The modules that the configs name, and those that they import."""
    classes = [own_classes(folder / file) for file in ("config.json", "tokenizer_config.json")]
    wanted, seen = set(_MODULE.findall(json.dumps(classes))), set[str]()
    while wanted := wanted - seen:
        seen.add(module := wanted.pop())
        fetch_files(name, folder, [f"{module}.py"])
        if (path := folder / f"{module}.py").is_file():
            wanted |= {"".join(match) for match in _SIBLING.findall(path.read_text("utf-8", "replace"))}


def _may_have(name: str, revision: str, file: str) -> bool:
    """By the cache's list of the model's files, where it has one."""
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    try:
        return any(each.path == file for each in get_cached_repo_tree(name, revision=revision))
    except CachedRepoTreeNotFoundError:
        return True


def _missing_weights(folder: Path) -> list[str]:
    return [name for name in weight_files(folder) if not (folder / name).is_file()]


def _from_hub(name: str, weights: bool) -> Path:
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    try:
        config = try_to_load_from_cache(name, "config.json")
    except HFValidationError as error:
        raise StartupError(f"{name!r} is neither a folder nor a model name of the form owner/name.") from error
    if isinstance(config, str):
        folder = Path(config).parent
        has_tokenizer = any((folder / file).is_file() for file in _VOCABULARIES)
        if not weights or (has_tokenizer and not _missing_weights(folder)):
            return folder

    from server.download import download_small_files, download_weights

    # The weights come last, so that their presence shows that a download is complete.
    folder = download_small_files(name, _SMALL_FILES)
    if weights and (folder / "config.json").is_file():
        download_weights(name, folder.name, _missing_weights(folder))
    return folder
