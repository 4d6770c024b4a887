"""The models that the settings name. Whatever can be refused is refused before any of their weights is downloaded."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import structlog

from config.errors import StartupError
from config.settings import Settings
from config.values import SPECULATIVE_MODES
from engine.messages import DraftModel, Start
from engine.models.draft_head_spec import settle_draft_head
from engine.models.parameter_count import weight_bytes
from engine.models.reading import read_spec
from engine.models.spec import ModelSpec
from engine.startup.planning import wanted_context
from server.startup.embedding_model import EmbeddingModel, explaining_embedding, read_embedding_model
from server.startup.encoder_trial import try_encoder
from server.startup.finding import find_model
from server.startup.gguf_files import GgufFiles
from server.startup.gguf_names import ChoiceError
from server.startup.hub import HubFiles, ModelFiles
from server.startup.tokenizer_files import check_gguf_tokenizer, load_gguf_tokenizer, load_tokenizer
from server.text.gguf.vocabulary import GgufVocabulary, as_converted
from server.text.tokenizer import Tokenizer

log = structlog.get_logger()


@dataclass(frozen=True)
class _Decoder:
    files: ModelFiles | GgufFiles
    spec: ModelSpec


class ModelSet:
    def __init__(self, settings: Settings, serving: bool) -> None:
        """Reads the configs. Without `serving`, the cache need hold no more than those."""
        self._settings, self._serving = settings, serving
        self._own_tokenizer = settings.tokenizer in (None, settings.model)
        self._own_tokenizer &= settings.tokenizer_revision in (None, settings.revision)
        self.target = self._settled(self._decoder(settings.model, settings.revision, self._own_tokenizer))
        if self._own_tokenizer and not serving and isinstance(self.target.files, GgufFiles):
            check_gguf_tokenizer(self.target.files)
        self._draft = None
        if settings.draft_model:
            with self._explaining_draft():
                self._draft = self._decoder(settings.draft_model, None, tokenizer=True)
        self.embedding: EmbeddingModel | None = None
        if name := settings.embedding_model:
            with explaining_embedding(name):
                self.embedding = read_embedding_model(self._find_encoder(name), settings.trust_remote_code)

    @property
    def draft(self) -> ModelSpec | None:
        return self._draft.spec if self._draft else None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        settings, files = self._settings, self.target.files
        if self._own_tokenizer:
            return self._load_tokenizer(files)
        name, revision = settings.tokenizer or settings.model, settings.tokenizer_revision
        try:
            files = find_model(name, revision, settings.download_dir, weights=False, tokenizer=True)
            _warn_of_unused_revision(files, "tokenizer-revision", revision)
            if settings.trust_remote_code and isinstance(files, ModelFiles):
                files.fetch_code()
            return self._load_tokenizer(files)
        except StartupError as error:
            raise StartupError(f"tokenizer is {name!r}, which cannot be used. {error}") from error

    def rehearse(self) -> None:
        """Raises what the worker would, as far as that shows without the weights. It can take seconds."""
        wanted_context(self._settings, self.target.spec, self.draft)
        weight_bytes(self.target.spec, self.target.spec.resolve_precision(self._settings))
        if self.draft:
            with self._explaining_draft():
                weight_bytes(self.draft, self.draft.resolve_precision(self._settings))
        if self.embedding:
            with explaining_embedding(self.embedding.files.name):
                try_encoder(self.embedding)

    def fetch(self) -> Start:
        """Downloads the weights, and returns what the worker needs to load them."""
        target, draft, embedding, tokenizer = self.target, self._draft, self.embedding, self.tokenizer
        if draft:
            with self._explaining_draft():
                if not self._shares_vocabulary(draft):
                    raise StartupError(f"Its vocabulary is not that of {self._settings.model}.")
        sources = [each.files for each in (target, draft, embedding) if each]
        if any(files.absent(files.weight_files()) for files in sources):
            self.rehearse()
        if embedding:
            with explaining_embedding(embedding.files.name):
                embedding.fetch_weights()
        if draft:
            with self._explaining_draft():
                draft.files.fetch_weights()
        target.files.fetch_weights()
        target = self.target = self._settled(target)  # only the weights may show whether there is a head
        return Start(
            self._settings.to_wire(),
            target.spec,
            str(target.files.path),
            min(tokenizer.size, target.spec.vocab_size),
            DraftModel(draft.spec, str(draft.files.path)) if draft else None,
            embedding.spec if embedding else None,
            tokenizer.vocabulary,
        )

    def _settled(self, target: _Decoder) -> _Decoder:
        return replace(target, spec=settle_draft_head(target.spec, self._settings, target.files.path))

    def _load_tokenizer(self, files: ModelFiles | GgufFiles) -> Tokenizer:
        if isinstance(files, GgufFiles):
            return load_gguf_tokenizer(files)
        return load_tokenizer(files.folder, self._settings.trust_remote_code)

    def _shares_vocabulary(self, draft: _Decoder) -> bool:
        ours = self.tokenizer.backend.get_vocab()
        if isinstance(draft.files, GgufFiles):  # only its tokens count, so its pre-tokenizer need not be a known one
            theirs = GgufVocabulary(draft.files.metadata).ids
        else:
            theirs = self._load_tokenizer(draft.files).backend.get_vocab()
            if not isinstance(self.target.files, GgufFiles):
                return theirs == ours
        rows = min(self.target.spec.vocab_size, draft.spec.vocab_size)
        return as_converted(theirs, rows) == as_converted(ours, rows)

    def _decoder(self, name: str, revision: str | None, tokenizer: bool) -> _Decoder:
        files = self._find(name, revision, tokenizer)
        if isinstance(files, GgufFiles):
            _log_choice(files)
            spec = files.read_spec()
        else:
            spec = read_spec(files.folder, self._settings.trust_remote_code)
            if self._serving or isinstance(files, HubFiles):  # a plan can be made for a folder with only a config
                files.check_weights()
        if spec.towers:
            message = f"{name} also takes {' and '.join(spec.towers)}, but only its text model is served."
            log.warning("tower_ignored", message=message, model=name, towers=spec.towers)
        return _Decoder(files, spec)

    def _find_encoder(self, name: str) -> ModelFiles:
        with contextlib.suppress(ChoiceError):
            if isinstance(files := self._find(name, None, True), ModelFiles):
                return files
        raise StartupError("It is a GGUF, and an embedding model must be in the sentence-transformers format.")

    def _find(self, name: str, revision: str | None, tokenizer: bool) -> ModelFiles | GgufFiles:
        settings, serving = self._settings, self._serving
        files = find_model(name, revision, settings.download_dir, weights=serving, tokenizer=tokenizer and serving)
        _warn_of_unused_revision(files, "revision", revision)
        if isinstance(files, GgufFiles):
            return files
        files.check_config()
        if tokenizer:
            files.check_tokenizer()
        if settings.trust_remote_code:
            files.fetch_code()
        if files.has("adapter_config.json"):
            message = f"{name} holds an adapter (adapter_config.json), which is not applied. Its base model is served."
            log.warning("adapter_ignored", message=message, model=name)
        return files

    @contextlib.contextmanager
    def _explaining_draft(self) -> Iterator[None]:
        try:
            yield
        except StartupError as error:
            wrong = f"speculative is {self._settings.speculative!r}, which is not "
            raise StartupError(f"{wrong}{', '.join(SPECULATIVE_MODES)} or a usable draft model. {error}") from error


def _log_choice(files: GgufFiles) -> None:
    if files.others:
        message = (
            f"{files.name} has several quantizations, and {files.first} is the one used. For another, write "
            f"{files.name}:TAG with one of {', '.join(files.others)}."
        )
        log.info("quantization_chosen", message=message, model=files.name, file=files.first)


def _warn_of_unused_revision(files: ModelFiles | GgufFiles, setting: str, revision: str | None) -> None:
    source = files.source if isinstance(files, GgufFiles) else files
    if revision and not isinstance(source, HubFiles):
        message = f"Ignoring {setting} {revision!r}, since {source.name} is a local folder; using the files there."
        log.warning("setting_ignored", message=message, setting=setting, value=revision, using=None)
