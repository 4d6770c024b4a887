"""Reads a model's spec from its transformers config, and decides on its path. Needs no torch."""

import importlib
import pkgutil
from pathlib import Path
from typing import Any

from config.errors import StartupError, first_line
from engine.models import families
from engine.models.model_config import Family, ModelConfig, NotTunedError
from engine.models.own_code import runs_own_code
from engine.models.refusals import check_config, refusal
from engine.models.spec import ModelSpec

_FILES = [
    importlib.import_module(f"{families.__name__}.{each.name}") for each in pkgutil.iter_modules(families.__path__)
]
FAMILIES: dict[str, Family] = {model_type: file.FAMILY for file in _FILES for model_type in file.FAMILY.model_types}


def read_spec(folder: Path, trust: bool = False) -> ModelSpec:
    """Reads `config.json` in the folder, or raises StartupError with the reason why the model cannot be served.

    `trust` lets the Python that comes with the model run.
    """
    from transformers import AutoConfig

    try:
        own_code = runs_own_code(folder, trust)
        return _describe(
            AutoConfig.from_pretrained(folder, trust_remote_code=own_code), str(folder) if own_code else None
        )
    except StartupError:
        raise
    except Exception as error:  # each config class checks its fields in its own way
        detail = " ".join(str(error).split("\n\n")[0].split()) or first_line(error)
        raise StartupError(f"Cannot read the model's config in {folder}: {detail}") from error


def _describe(config: Any, code: str | None) -> ModelSpec:
    model_type = config.get_text_config().model_type
    family = FAMILIES.get(model_type)
    check_config(config, bool(code), family.layer_types if family else None)
    model = ModelConfig(config, family.windows if family else True, code)
    try:
        if code:
            raise NotTunedError("it runs code of its own")
        if family is None:
            raise NotTunedError(f"{model_type} is not one of the tuned families")
        return family.describe(model)
    except NotTunedError as reason:
        if family and (lacking := {family.layer_types.get(each, "") for each in model.layer_types} - {""}):
            raise refusal(model_type, f"{reason}, and the generic path lacks {min(lacking)}") from reason
        return model.generic_spec(str(reason))
