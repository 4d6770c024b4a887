"""What a request gets for the fields that it leaves out, and which tokens end a reply."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import structlog
from pydantic import ConfigDict, Field, ValidationError, create_model

from config.errors import StartupError
from config.sampling import OPTIONAL_RULES, SamplingRules
from engine.models.checkpoints.gguf.header import is_gguf, read_header
from server.text.gguf.vocabulary import GgufVocabulary

_Given = create_model(
    "Given", __config__=ConfigDict(allow_inf_nan=False), **OPTIONAL_RULES, max_tokens=(int | None, Field(None, ge=0))
)
API_DEFAULTS: dict[str, float] = asdict(SamplingRules())
_GGUF_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_GGUF_SAMPLING |= {name: name for name in ("top_k", "top_p", "min_p")}


@dataclass(frozen=True)
class ModelDefaults:
    sampling: dict[str, float]  # a value for each of API_DEFAULTS
    max_tokens: int | None
    sources: dict[str, str]  # where each value came from that is not the API's own
    eos_ids: frozenset[int]

    def log(self) -> None:
        values = self.sampling | ({"max_tokens": self.max_tokens} if self.max_tokens else {})
        changed = ", ".join(f"{name} {values[name]} from {source}" for name, source in self.sources.items())
        structlog.get_logger().info(
            "sampling_defaults",
            message=f"Sampling defaults: {changed or 'those of the API'}.",
            **values,
            eos_token_ids=sorted(self.eos_ids),
        )


def read_defaults(
    model: Path, tokenizer_eos: int | list[int] | None, vocab_size: int, override: dict[str, Any], samples: bool = True
) -> ModelDefaults:
    """`model` is a folder, or a GGUF file. Without `samples`, it gives only the tokens that end a reply."""
    own_source, own, ends = _read_gguf(model) if is_gguf(model) else _read_folder(model)
    values: dict[str, Any] = dict(API_DEFAULTS)
    sources = {}
    for source, given in [(own_source, own if samples else {}), ("--override-generation-config", override)]:
        for name, value in given.items():
            name = "max_tokens" if name == "max_new_tokens" else name
            if name not in _Given.model_fields or value is None:
                continue
            try:
                values[name] = getattr(_Given.model_validate({name: value}), name)
                sources[name] = source
            except ValidationError as error:
                using = values.get(name)
                problem = error.errors()[0]["msg"].lower()
                message = f"Ignoring {name} {value!r} from {source} ({problem}); using {using}."
                structlog.get_logger().warning(
                    "setting_ignored", message=message, setting=name, value=value, using=using
                )

    eos_ids = set()
    for listed in (tokenizer_eos, *ends):
        for token in listed if isinstance(listed, list) else [listed]:
            if isinstance(token, int) and 0 <= token < vocab_size:
                eos_ids.add(token)
    max_tokens = values.pop("max_tokens", None)
    return ModelDefaults(values, max_tokens or None, sources, frozenset(eos_ids))


def _read_folder(folder: Path) -> tuple[str, dict[str, Any], list[Any]]:
    generation_config, config = _read_object(folder / "generation_config.json"), _read_object(folder / "config.json")
    configs = config, config.get("text_config") or {}, generation_config
    return "generation_config.json", generation_config, [each.get("eos_token_id") for each in configs]


def _read_gguf(file: Path) -> tuple[str, dict[str, Any], list[Any]]:
    metadata = read_header(file).metadata
    given = {name: metadata.get(f"general.sampling.{key}") for key, name in _GGUF_SAMPLING.items()}
    # As a float32, 0.6 has become 0.6000000238.
    given = {name: float(f"{value:.6g}") if isinstance(value, float) else value for name, value in given.items()}
    return file.name, given, list(GgufVocabulary(metadata).end_ids())


def _read_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes()) if path.exists() else {}
    except (OSError, ValueError) as error:
        raise StartupError(f"Cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} does not hold a JSON object.")
    return content
