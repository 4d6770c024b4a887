"""Finds the adapters that the settings name, and the base of a model that is only an adapter."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass

from config.errors import StartupError
from config.settings import Settings
from engine.models.adapters.reading import CONFIG, WEIGHTS, check_config, read_adapter, read_config
from engine.models.spec import AdapterSpec, ModelSpec
from server.startup.hub import HubFiles, ModelFiles, find_cached, is_repository_name, list_repository

_ADAPTED_FOR_AUDIO = ("granite_speech", "granite_speech_plus")  # which switch their adapter off for a text


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter's files, and the name under which it is served."""

    name: str
    files: ModelFiles

    def base(self) -> tuple[str, str | None]:
        """Returns the name and the revision of the base model that its config names."""
        with _explaining(self.name, self.files.name):
            self.files.fetch([CONFIG])
            config = read_config(self.files.folder)
            name = config.get("base_model_name_or_path")
            if not name or not isinstance(name, str):
                raise StartupError(
                    "It is an adapter, and no whole model, and names no base_model_name_or_path. Serve its base "
                    "with --lora-modules NAME=PATH."
                )
            return name, config.get("revision")

    def runs_on_own_weights(self) -> bool:
        """Whether its base is the model that lies beside it, rather than the one that its config names.

        As in transformers, a repository's adapter goes on the base that it names: the weights beside it are often those
        that it has been merged into already.
        """
        if self.files.absent(["config.json"]):
            return False
        if not isinstance(self.files, HubFiles):
            return True
        with _explaining(self.name, self.files.name):
            named = read_config(self.files.folder).get("base_model_name_or_path")
        return named == self.files.name or not is_repository_name(named)

    def fitted(self, spec: ModelSpec) -> AdapterSpec:
        """Checks the adapter against a model, and describes it.

        This downloads its weights, which are small, and whose shapes the plan needs.
        """
        files = self.files
        remedy = f" To serve the weights beside it alone, take {CONFIG} out of their folder."
        with _explaining(self.name, files.name, remedy if has_adapter_beside(files) else ""):
            files.fetch([CONFIG])
            if files.absent([CONFIG]):
                raise StartupError(f"It has no {CONFIG}, so it is not an adapter in PEFT's format.")
            check_config(read_config(files.folder), spec)
            files.fetch([WEIGHTS])
            if files.absent([WEIGHTS]):
                raise StartupError(f"It has no {WEIGHTS}. Octavo reads an adapter only from safetensors.")
            return read_adapter(self.name, files.folder, spec)


def own_adapter(name: str, files: ModelFiles, named: list[Adapter]) -> Adapter | None:
    """The adapter that the main model is, or that lies beside its weights.

    One beside the weights that is also among the `named` adapters is served under that name alone.
    """
    if files.absent(["config.json"]):
        return Adapter(name, files) if files.has(CONFIG) else None
    if has_adapter_beside(files) and all(each.files.folder != files.folder for each in named):
        return Adapter(name, files)
    return None


def has_adapter_beside(files: ModelFiles) -> bool:
    """Whether transformers would apply an adapter from a whole model's own files to a text."""
    if files.absent(["config.json", CONFIG]):
        return False
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # the model's reader says what is wrong
        return json.loads((files.folder / "config.json").read_bytes())["model_type"] not in _ADAPTED_FOR_AUDIO
    return True


def named_adapters(settings: Settings) -> Iterator[Adapter]:
    """Finds each adapter of `lora-modules`."""
    for name, path in settings.adapters.items():
        with _explaining(name, path):
            if name in {*settings.model_names, settings.embedding_model, settings.reranker_model}:
                raise StartupError("Another of this server's models has that name.")
            if path.lower().endswith(".gguf"):
                raise StartupError("It is a GGUF, and an adapter must be in PEFT's format. That fits a GGUF base too.")
            files = _find_adapter(path, settings.download_dir)
        yield Adapter(name, files)


def _find_adapter(path: str, cache: str | None) -> ModelFiles:
    cached = find_cached(path, None, cache)
    if cached is None:
        return list_repository(path, None, cache)
    if not cached.absent([CONFIG, WEIGHTS]):
        return cached
    with cached.explaining_lack([CONFIG, WEIGHTS]):
        return list_repository(path, None, cache)


@contextlib.contextmanager
def _explaining(name: str, path: str, remedy: str = "") -> Iterator[None]:
    """Puts the adapter's name before a StartupError's text, and `remedy` after it."""
    try:
        yield
    except StartupError as error:
        where = "" if name == path else f" ({path})"
        raise StartupError(f"The adapter {name!r}{where} cannot be served. {error}{remedy}") from error
