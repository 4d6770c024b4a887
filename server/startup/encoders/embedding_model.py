"""Reads an embedding model's sentence-transformers files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from config.errors import StartupError
from engine.models.encoder_spec import POOLINGS, Dense, EncoderSpec, Normalize
from engine.models.own_code import check_own_encoder_code
from server.inference.embedder import Embedder, EmbeddingText
from server.inference.queue_limit import QueueLimit
from server.startup.encoders.files import (
    MODEL,
    MODULES,
    TRANSFORMER,
    EncoderModel,
    read_activation,
    read_config,
    read_modules,
    read_options,
    shared_fields,
)
from server.startup.hub import ModelFiles
from server.startup.tokenizer_files import load_tokenizer
from server.worker.link import WorkerLink

# Older files have a switch for each pooling, in the order of POOLINGS.
_SWITCHES = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
_TEXT = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "model_type": ("SentenceTransformer",),
    "transformer_task": ("feature-extraction",),
    "modality_config": (_TEXT,),
    "module_input_name": ("sentence_embedding",),
    "module_output_name": ("sentence_embedding", "token_embeddings"),
}


@dataclass(frozen=True)
class EmbeddingModel(EncoderModel):
    """An embedding model, with the prompts that it puts before its inputs."""

    text: EmbeddingText

    def embedder(self, names: list[str], link: WorkerLink, queue: QueueLimit) -> Embedder:
        return Embedder(names, self.spec, self.text, self.tokenizer, link, queue)


def read_embedding_model(files: ModelFiles, trust: bool, ignore: bool = False) -> EmbeddingModel:
    """Reads all of an embedding model but its weights.

    `trust` runs the model's own code, and `ignore` serves the model without it.
    """
    folder = files.folder
    check_own_encoder_code(folder, trust, ignore)
    files.fetch([MODULES, TRANSFORMER, MODEL])
    if not (folder / MODULES).is_file():
        raise StartupError(f"It has no {MODULES}, in which a sentence-transformers model says how to pool.")
    modules = read_modules(folder)
    kinds = [module.kind for module in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or modules[0].path or set(kinds[2:]) - {"Dense", "Normalize"}:
        raise StartupError(
            f"Its modules are {', '.join(kinds)}, but only a Transformer in the top folder, then Pooling, then any of "
            "Dense and Normalize can be run."
        )
    dense_weights = [f"{module.path}/model.safetensors" for module in modules if module.kind == "Dense"]
    configs = [module.config_file for module in modules[1:] if module.kind != "Normalize"]
    optional = [module.config_file for module in modules if module.kind == "Normalize"]
    files.fetch(configs + [file for file in optional if files.has(file)])
    files.check_weights()
    for file in configs + dense_weights:
        if files.has(file) is False:
            raise StartupError(f"It has no {file}.")

    pooling = _options(folder / modules[1].config_file)
    transformer = _options(folder / TRANSFORMER)
    text = msgspec.convert(transformer | pooling | _options(folder / MODEL), EmbeddingText)
    if text.default_prompt_name not in (None, *text.prompts):
        raise StartupError(f"Its default prompt {text.default_prompt_name!r} is not among its prompts.")
    weight_files = files.weight_files() + dense_weights
    spec = EncoderSpec(
        **shared_fields(files, read_config(folder, trust), transformer, trust),
        weight_bytes=sum(map(files.size, weight_files)),
        poolings=_poolings(pooling),
        head=tuple(_layer(module.kind, folder / module.path) for module in modules[2:]),
    )
    return EmbeddingModel(files, weight_files, spec, load_tokenizer(folder, trust), text)


def _options(path: Path) -> dict[str, Any]:
    return read_options(path, _SUPPORTED)


def _poolings(options: dict[str, Any]) -> tuple[str, ...]:
    """The poolings that the Pooling module's options ask for."""
    switched = [name for name, switch in zip(POOLINGS, _SWITCHES, strict=True) if options.get(f"pooling_mode_{switch}")]
    modes = options.get("pooling_mode") or switched or "mean"
    poolings = (modes,) if isinstance(modes, str) else tuple(modes)
    if unknown := set(poolings) - set(POOLINGS):
        raise StartupError(f"Its pooling is {min(unknown)!r}, which is none of {', '.join(POOLINGS)}.")
    return poolings


def _layer(kind: str, folder: Path) -> Dense | Normalize:
    """Describes a Dense or a Normalize module."""
    options = _options(folder / "config.json")
    if kind == "Normalize":
        return Normalize()
    activation = read_activation(options.get("activation_function", "torch.nn.Tanh"), "A Dense module's")
    return Dense(
        str(folder),
        inputs=options["in_features"],
        outputs=options["out_features"],
        bias=options.get("bias", True),
        activation=activation,
    )
