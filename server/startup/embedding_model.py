"""Reads an embedding model's sentence-transformers files, and refuses at start what could not be honoured."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from config.errors import StartupError
from engine.models.encoder_spec import ACTIVATIONS, POOLINGS, Dense, EncoderSpec, Normalize
from engine.models.own_code import untrusted
from server.inference.embedder import Embedder, EmbeddingText
from server.inference.queue_limit import QueueLimit
from server.startup.hub import ModelFiles, own_classes
from server.startup.tokenizer_files import load_tokenizer
from server.text.tokenizer import Tokenizer
from server.worker.link import WorkerLink

_MODULES, _TRANSFORMER, _MODEL = "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"
# Older files have a switch for each pooling, in the order of POOLINGS.
_SWITCHES = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
_TEXT = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
# Options that would change the vectors, each with the values at which it does not. Empty values never do.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "model_type": ("SentenceTransformer",),
    "transformer_task": ("feature-extraction",),
    "modality_config": (_TEXT,),
    "module_input_name": ("sentence_embedding",),
    "module_output_name": ("sentence_embedding", "token_embeddings"),
    **dict.fromkeys(["model_args", "config_args", "tokenizer_args", "tokenizer_name_or_path", "use_residual"], ()),
    **dict.fromkeys(["model_kwargs", "config_kwargs", "processor_kwargs", "processing_kwargs"], ()),
    **dict.fromkeys(["query_length", "document_length", "query_expansion"], ()),
}


@dataclass(frozen=True)
class EmbeddingModel:
    files: ModelFiles
    weight_files: list[str]
    spec: EncoderSpec
    text: EmbeddingText
    tokenizer: Tokenizer

    def embedder(self, link: WorkerLink, queue: QueueLimit) -> Embedder:
        return Embedder(self.files.name, self.spec, self.text, self.tokenizer, link, queue)

    def fetch_weights(self) -> None:
        self.files.fetch_weights()
        self.files.fetch(self.weight_files)


@contextlib.contextmanager
def explaining_embedding(name: str) -> Iterator[None]:
    try:
        yield
    except (StartupError, OSError, ValueError, LookupError, TypeError, AttributeError, ImportError) as error:
        reason = error if isinstance(error, StartupError) else f"Its files cannot be read: {error!r}"
        raise StartupError(f"embedding-model is {name!r}, which cannot be served. {reason}") from error


def read_embedding_model(files: ModelFiles, trust: bool) -> EmbeddingModel:
    """Downloads no weights."""
    folder = files.folder
    files.fetch([_MODULES, _TRANSFORMER, _MODEL])
    if not (folder / _MODULES).is_file():
        raise StartupError(f"It has no {_MODULES}, in which a sentence-transformers model says how to pool.")
    modules = [(_kind(each["type"]), each["path"]) for each in json.loads((folder / _MODULES).read_bytes())]
    kinds = [kind for kind, _ in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or modules[0][1] or set(kinds[2:]) - {"Dense", "Normalize"}:
        raise StartupError(
            f"Its modules are {', '.join(kinds)}, but only a Transformer in the top folder, then Pooling, then any of "
            "Dense and Normalize can be run."
        )
    dense_weights = [f"{path}/model.safetensors" for kind, path in modules if kind == "Dense"]
    configs = [f"{path}/config.json" for kind, path in modules[1:] if kind != "Normalize"]
    files.fetch(configs)
    files.check_weights()
    for file in configs + dense_weights:
        if files.has(file) is False:
            raise StartupError(f"It has no {file}.")

    pooling, transformer = _options(folder / configs[0]), _options(folder / _TRANSFORMER)
    text = msgspec.convert(transformer | pooling | _options(folder / _MODEL), EmbeddingText)
    if text.default_prompt_name not in (None, *text.prompts):
        raise StartupError(f"Its default prompt {text.default_prompt_name!r} is not among its prompts.")
    config, weight_files = _config(folder, trust), files.weight_files() + dense_weights
    spec = EncoderSpec(
        folder=str(folder),
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=getattr(config, "intermediate_size", None) or 4 * config.hidden_size,
        heads=config.num_attention_heads,
        max_tokens=_max_tokens(folder, config, transformer),
        weight_bytes=sum(map(files.size, weight_files)),
        poolings=_poolings(pooling),
        head=tuple(_layer(kind, folder / path) for kind, path in modules[2:]),
        trusted=trust,
    )
    return EmbeddingModel(files, weight_files, spec, text, load_tokenizer(folder, trust))


def _kind(module: str) -> str:
    """sentence-transformers' own classes move between its modules. Anybody else's keeps its whole name."""
    return module.rpartition(".")[2] if module.startswith("sentence_transformers.") else module


def _options(path: Path) -> dict[str, Any]:
    options: dict[str, Any] = json.loads(path.read_bytes()) if path.is_file() else {}
    for name, harmless in _UNSUPPORTED.items():
        if options.get(name) and options[name] not in harmless:
            raise StartupError(f"{path} sets {name} to {options[name]!r}, which is not supported.")
    return options


def _config(folder: Path, trust: bool) -> Any:
    from transformers import AutoConfig

    classes = own_classes(folder / "config.json")
    if not trust and isinstance(classes, dict) and classes.get("AutoModel"):
        raise untrusted("It")
    config = AutoConfig.from_pretrained(folder, trust_remote_code=trust)
    if config.is_encoder_decoder or config.model_type in ("t5", "mt5", "umt5"):
        raise StartupError(f"Encoder-decoder models, such as this {config.model_type}, are not supported.")
    return config


def _max_tokens(folder: Path, config: Any, transformer: dict[str, Any]) -> int:
    path = folder / "tokenizer_config.json"
    stated = transformer.get("max_seq_length") or (
        path.is_file() and json.loads(path.read_bytes()).get("model_max_length")
    )
    positions = config.max_position_embeddings
    return int(min(stated or positions, positions))


def _poolings(options: dict[str, Any]) -> tuple[str, ...]:
    switched = [name for name, switch in zip(POOLINGS, _SWITCHES, strict=True) if options.get(f"pooling_mode_{switch}")]
    modes = options.get("pooling_mode") or switched or "mean"
    poolings = (modes,) if isinstance(modes, str) else tuple(modes)
    if unknown := set(poolings) - set(POOLINGS):
        raise StartupError(f"Its pooling is {min(unknown)!r}, which is none of {', '.join(POOLINGS)}.")
    return poolings


def _layer(kind: str, folder: Path) -> Dense | Normalize:
    options = _options(folder / "config.json")
    if kind == "Normalize":
        return Normalize()
    function = options.get("activation_function", "torch.nn.Tanh")
    if not function.startswith("torch.nn.") or (activation := function.rpartition(".")[2]) not in ACTIVATIONS:
        raise StartupError(f"A Dense module's activation is {function}, not torch's {', '.join(ACTIVATIONS)}.")
    return Dense(str(folder), options["in_features"], options["out_features"], options.get("bias", True), activation)
