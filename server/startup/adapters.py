"""Finds the adapters that the settings name, and the base of a model that is only an adapter."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from config.errors import StartupError
from config.settings import Settings
from engine.models.adapters.reading import CONFIG, WEIGHTS, check_config, read_adapter, read_config
from engine.models.reading import FAMILIES
from engine.models.spec import AdapterSpec, ModelSpec
from server.startup.hub import ModelFiles, find_cached, list_repository


@dataclass(frozen=True)
class Adapter:
    name: str
    files: ModelFiles

    def base(self) -> tuple[str, str | None]:
        """Its name and its revision."""
        with _explaining(self.name, self.files.name):
            self.files.fetch([CONFIG])
            config = read_config(self.files.folder)
            if not (isinstance(name := config.get("base_model_name_or_path"), str) and name):
                raise StartupError(
                    "It is an adapter, and no whole model, and names no base_model_name_or_path. Serve its base "
                    "with --lora-modules NAME=PATH."
                )
            return name, config.get("revision")

    def fitted(self, spec: ModelSpec) -> AdapterSpec:
        """Downloads its weights, which are small, and whose shapes the plan needs."""
        files = self.files
        with _explaining(self.name, files.name):
            files.fetch([CONFIG])
            if files.absent([CONFIG]):
                raise StartupError(f"It has no {CONFIG}, so it is not an adapter in PEFT's format.")
            check_config(read_config(files.folder), spec)
            files.fetch([WEIGHTS])
            if files.absent([WEIGHTS]):
                raise StartupError(f"It has no {WEIGHTS}. Octavo reads an adapter only from safetensors.")
            return read_adapter(self.name, files.folder, spec, FAMILIES)


def is_adapter(files: ModelFiles) -> bool:
    return bool(files.absent(["config.json"]) and files.has(CONFIG))


def named_adapters(settings: Settings) -> Iterator[Adapter]:
    for name, path in settings.adapters.items():
        with _explaining(name, path):
            if name in {*settings.model_names, settings.embedding_model, settings.reranker_model}:
                raise StartupError("Another of this server's models has that name.")
            if path.lower().endswith(".gguf"):
                raise StartupError("It is a GGUF, and an adapter must be in PEFT's format. That fits a GGUF base too.")
            files: ModelFiles | None = find_cached(path, None, settings.download_dir)
            if files is None or files.absent([CONFIG, WEIGHTS]):
                files = list_repository(path, None, settings.download_dir)
        yield Adapter(name, files)


@contextlib.contextmanager
def _explaining(name: str, path: str) -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        where = "" if name == path else f" ({path})"
        raise StartupError(f"The adapter {name!r}{where} cannot be served. {error}") from error
