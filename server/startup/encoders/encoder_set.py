"""A server's embedding model and its reranker, each beside the main model or in its place."""

import contextlib
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING

from config.errors import StartupError
from config.file_stamps import FileStamps
from config.settings import Settings
from engine.messages import Start
from engine.models.encoder_spec import EncoderSpec, Role
from server.startup.adapters import has_adapter_beside
from server.startup.encoders.embedding_model import EmbeddingModel, read_embedding_model
from server.startup.encoders.files import MODEL, MODULES, EncoderModel, explaining
from server.startup.encoders.reranker_model import RerankerModel, read_reranker_model
from server.startup.encoders.trial import try_encoder
from server.startup.finding import check_files, find_model
from server.startup.gguf_files import GgufFiles
from server.startup.gguf_names import ChoiceError
from server.startup.hub import ModelFiles

if TYPE_CHECKING:
    from server.inference.embedder import Embedder
    from server.inference.reranker import Reranker
    from server.inference.service import Service


def role_of(settings: Settings, files: ModelFiles | GgufFiles) -> tuple[Role | None, bool]:
    """What the main model is as an encoder, and whether it also generates. A fault is left for its reader to name."""
    if isinstance(files, GgufFiles):
        return None, True
    if settings.reranker_model == settings.model:
        return "reranker", False
    with contextlib.suppress(StartupError, OSError, ValueError, LookupError, TypeError, AttributeError):
        architecture = (json.loads((files.folder / "config.json").read_bytes()).get("architectures") or [""])[0]
        if architecture.endswith("ForSequenceClassification"):
            return "reranker", False
        if files.has(MODULES):
            files.fetch([MODULES, MODEL])
            options = {} if files.absent([MODEL]) else json.loads((files.folder / MODEL).read_bytes())
            is_causal = architecture.endswith("ForCausalLM")
            if options.get("model_type") == "CrossEncoder":  # programs also ask such a model for logprobs
                return None if is_causal and settings.reranker_model else "reranker", is_causal
            if not (is_causal and settings.embedding_model):
                return "embedding", False
    return None, True


def _check_no_adapter(files: ModelFiles) -> None:
    if has_adapter_beside(files):
        raise StartupError(
            "An adapter lies beside its weights (adapter_config.json), and adapters apply only to a model that "
            "generates. Merge it into the weights with peft's merge_and_unload."
        )


class EncoderSet:
    def __init__(self, settings: Settings, serving: bool, main: tuple[Role, ModelFiles] | None = None) -> None:
        """`main` is the model that `settings.model` names, where that is one of them."""
        self._settings, self._serving, self._main = settings, serving, main and main[0]
        given: dict[Role, str | None] = {"embedding": settings.embedding_model, "reranker": settings.reranker_model}
        if main and given.pop(main[0]) not in (None, settings.model):
            raise StartupError(
                f"{settings.model} is itself the server's {main[0]} model, so {main[0]}-model must be unset."
            )
        self._models: dict[Role, EncoderModel] = {}
        for role, name in (({main[0]: settings.model} if main else {}) | given).items():
            if name:
                with explaining(self._setting(role), name):
                    files = main[1] if main and role == main[0] else self._find(name, role)
                    check_files(files, settings.trust_remote_code, tokenizer=True)
                    _check_no_adapter(files)
                    read = read_embedding_model if role == "embedding" else read_reranker_model
                    self._models[role] = read(files, settings.trust_remote_code, settings.ignore_remote_code)

    def __iter__(self) -> Iterator[EncoderModel]:
        """The main model first."""
        return iter(self._models.values())

    @property
    def specs(self) -> tuple[EncoderSpec, ...]:
        return tuple(model.spec for model in self)

    @property
    def lacks_weights(self) -> bool:
        return any(model.files.absent(model.weight_files) for model in self)

    def stamps(self) -> FileStamps:
        """The stamps of every file that the models are read from."""
        stamps = FileStamps()
        for model in self:
            stamps |= model.files.stamps() | FileStamps.of(*(model.files.folder / file for file in model.weight_files))
        return stamps

    def names(self, role: Role) -> list[str]:
        settings = self._settings
        return settings.model_names if role == self._main else [self._models[role].files.name]

    def rehearse(self) -> None:
        """Raises what the worker would, as far as that shows without the weights. It can take seconds."""
        for model in self:
            with explaining(self._setting(model.spec.role), model.files.name):
                try_encoder(model)

    def fetch_weights(self) -> None:
        for model in self:
            with explaining(self._setting(model.spec.role), model.files.name):
                model.fetch_weights()

    def fetch(self) -> Start:
        """Downloads the weights, and returns what a worker needs to load them alone."""
        if self.lacks_weights:
            self.rehearse()
        self.fetch_weights()
        return Start(self._settings.to_wire(), encoders=self.specs)

    def embedder(self, service: "Service") -> "Embedder | None":
        """The front end of the embedding model, if there is one. It shares the service's worker and queue."""
        model = self._models.get("embedding")
        if not isinstance(model, EmbeddingModel):
            return None
        return model.embedder(self.names("embedding"), service.link, service.queue)

    def reranker(self, service: "Service") -> "Reranker | None":
        """The front end of the reranker, if there is one. It shares the service's worker and queue."""
        model = self._models.get("reranker")
        if not isinstance(model, RerankerModel):
            return None
        return model.reranker(self.names("reranker"), service.link, service.queue)

    def _setting(self, role: Role) -> str:
        return "model" if role == self._main else f"{role}-model"

    def _find(self, name: str, role: Role) -> ModelFiles:
        with contextlib.suppress(ChoiceError):
            files = find_model(name, None, self._settings.download_dir, weights=self._serving, tokenizer=self._serving)
            if isinstance(files, ModelFiles):
                return files
        what = "an embedding model" if role == "embedding" else "a reranker"
        raise StartupError(f"It is a GGUF, and {what} must be in the sentence-transformers format.")
