"""Finds a model's files: in a local folder, in the Hugging Face cache, or by downloading them."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from config.errors import StartupError

_INDEX = "model.safetensors.index.json"
_VOCABULARIES = ["tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tiktoken.model"]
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
    "quantize_config.json",
    "hf_quant_config.json",
    "adapter_config.json",
    "modules.json",
    "config_sentence_transformers.json",
    "preprocessor_config.json",
    "processor_config.json",
    _INDEX,
    *_VOCABULARIES,
]


@dataclass(frozen=True)
class ModelFiles:
    """A local folder."""

    name: str
    folder: Path

    @property
    def path(self) -> Path:
        """What the worker loads."""
        return self.folder

    @property
    def is_listed(self) -> bool:
        """Whether all the files are known, and not only those that have been downloaded."""
        return True

    def gguf_files(self) -> list[str]:
        """Publishers put a split set into a sub-folder, and never deeper."""
        found = (path for depth in ("*", "*/*") for path in self.folder.glob(f"{depth}.[gG][gG][uU][fF]"))
        return [str(path.relative_to(self.folder)) for path in found if path.is_file()]

    def has(self, file: str) -> bool | None:
        """Whether it has been downloaded or not. None where only the hub knows."""
        return (self.folder / file).is_file()

    def size(self, file: str) -> int:
        return (self.folder / file).stat().st_size

    def fetch(self, files: list[str]) -> None:
        """Brings into the folder those of the files that the model has."""

    def absent(self, files: list[str]) -> list[str]:
        return [file for file in files if not (self.folder / file).is_file()]

    def weight_files(self) -> list[str]:
        if not (index := self.folder / _INDEX).is_file():
            return ["model.safetensors"]
        try:
            return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise StartupError(f"{index} is not a valid safetensors index.") from error

    def check_config(self) -> None:
        if not self.absent(["config.json"]):
            return
        if self.has("adapter_config.json"):
            raise StartupError(f"{self.name} is an adapter, and no whole model.")
        raise StartupError(f"{self.name} has no config.json, so it is not a model in the transformers format.")

    def check_weights(self) -> None:
        """Downloads nothing."""
        if lacking := [file for file in self.weight_files() if self.has(file) is False]:
            if not self.absent([_INDEX]):
                raise StartupError(f"{self.name} lacks {lacking[0]}, which its {_INDEX} lists.")
            raise StartupError(f"{self.name} has no model.safetensors. Octavo reads only safetensors and GGUF.")

    def check_tokenizer(self) -> None:
        """What the list of files alone shows. Whatever else is wrong, loading the tokenizer says."""

    def fetch_weights(self) -> None:
        self.check_weights()
        self.fetch(self.weight_files())
        self.check_weights()

    def fetch_code(self) -> None:
        """The modules that the configs name, and those that they import."""
        classes = [own_classes(self.folder / file) for file in ("config.json", "tokenizer_config.json")]
        wanted, seen = set(_MODULE.findall(json.dumps(classes))), set[str]()
        while wanted := wanted - seen:
            seen.add(module := wanted.pop())
            self.fetch([f"{module}.py"])
            if (path := self.folder / f"{module}.py").is_file():
                wanted |= {"".join(match) for match in _SIBLING.findall(path.read_text("utf-8", "replace"))}


@dataclass(frozen=True)
class HubFiles(ModelFiles):
    """One commit of a repository. Every file is asked for by that commit, whatever its branch does meanwhile."""

    cache: str | None

    @property
    def commit(self) -> str:
        return self.folder.name

    @property
    def is_listed(self) -> bool:
        return self._listing is not None

    def gguf_files(self) -> list[str]:
        if self._listing is None:
            return super().gguf_files()
        return [file for file in self._listing if file.lower().endswith(".gguf")]

    def has(self, file: str) -> bool | None:
        from huggingface_hub import try_to_load_from_cache

        # The cache also knows the files that were asked for and are absent.
        if (cached := try_to_load_from_cache(self.name, file, self.cache, self.commit)) is not None:
            return isinstance(cached, str)
        return None if self._listing is None else file in self._listing

    def size(self, file: str) -> int:
        if not self.absent([file]):
            return super().size(file)
        from server.startup.download import remote_bytes

        return remote_bytes(self.name, self.commit, file)

    def fetch(self, files: list[str]) -> None:
        if wanted := [file for file in self.absent(files) if self.has(file) is not False]:
            from server.startup.download import download_files

            download_files(self.name, self.commit, self.cache, wanted)

    def check_tokenizer(self) -> None:
        if all(self.has(file) is False for file in _VOCABULARIES):
            has = "only Mistral's tekken.json" if self.has("tekken.json") else "no tokenizer"
            raise StartupError(
                f"{self.name} has {has}, and Octavo needs a tokenizer.json. Name a repository or a folder that has "
                "the model's with --tokenizer."
            )

    @cached_property
    def _listing(self) -> set[str] | None:
        from huggingface_hub import get_cached_repo_tree
        from huggingface_hub.errors import CachedRepoTreeNotFoundError

        try:
            return {each.path for each in get_cached_repo_tree(self.name, revision=self.commit, cache_dir=self.cache)}
        except CachedRepoTreeNotFoundError:
            return None


def find_files(
    name: str, revision: str | None = None, cache: str | None = None, *, weights: bool, tokenizer: bool
) -> ModelFiles:
    """A folder, or a repository with its small files downloaded.

    If the cache has the revision, with its `weights` and its `tokenizer` where those are wanted, that costs no network
    call. Otherwise the hub is asked which commit the revision is now.
    """
    if local := _find_folder(name):
        return local
    from huggingface_hub import try_to_load_from_cache

    cache, marks = _resolved(cache), _VOCABULARIES if tokenizer else ["config.json"]
    found = [path for file in marks if isinstance(path := try_to_load_from_cache(name, file, cache, revision), str)]
    if found:
        files = HubFiles(name, Path(found[0]).parent, cache)
        if not (weights and files.absent(["config.json", *files.weight_files()])):
            return files

    from server.startup.download import download_small_files

    return HubFiles(name, download_small_files(name, revision, cache, _SMALL_FILES), cache)


def list_repository(name: str, revision: str | None, cache: str | None) -> ModelFiles:
    """A folder, or a repository as the hub has it now, with none of its files downloaded."""
    if local := _find_folder(name):
        return local
    from server.startup.download import download_small_files

    return HubFiles(name, download_small_files(name, revision, _resolved(cache), []), _resolved(cache))


def find_cached(name: str, revision: str | None, cache: str | None) -> HubFiles | None:
    """The commit that the revision of a repository was when it was last fetched. Makes no network call."""
    if _find_folder(name):
        return None
    from huggingface_hub import snapshot_download

    cache = _resolved(cache)
    try:
        folder = snapshot_download(name, revision=revision, cache_dir=cache, allow_patterns=[], local_files_only=True)
    except OSError:  # which its errors for "not cached" are
        return None
    return HubFiles(name, Path(folder), cache)


def _find_folder(name: str) -> ModelFiles | None:
    """None for the name of a repository."""
    folder = Path(name).expanduser()
    if name and folder.is_dir():
        return ModelFiles(name, folder.resolve())
    if folder.is_file():
        raise StartupError(f"{name} is a file, and no GGUF. Give the folder that holds it and the model's other files.")
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise StartupError(f"The model folder {name} does not exist.")
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(name)
    except HFValidationError as error:
        raise StartupError(f"{name!r} is neither a folder nor a model name of the form owner/name.") from error
    return None


def _resolved(cache: str | None) -> str | None:
    return cache and str(Path(cache).expanduser().resolve())


def fetch_model(name: str, weights: bool) -> Path:
    """The folder that holds a model's config and tokenizer, and its weights if asked for."""
    files = find_files(name, weights=weights, tokenizer=True)
    files.check_config()
    if weights:
        files.fetch_weights()
    return files.folder


def own_classes(path: Path) -> object:
    """The auto_map of a config file. Whatever else is wrong with the file, the code that loads it says."""
    try:
        return json.loads(path.read_bytes()).get("auto_map")
    except (OSError, ValueError, AttributeError):
        return None
