"""Reads a model's spec from its transformers config or its GGUF header, and decides on its path. Needs no torch."""

import copy
import importlib
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from config.errors import StartupError, first_line
from engine.models import families
from engine.models.checkpoints.gguf.header import is_gguf, read_header
from engine.models.checkpoints.quantization.reading import read_scheme
from engine.models.checkpoints.stored_dtype import dtype_in_folder
from engine.models.draft_head_spec import with_head_tensors
from engine.models.gguf_config import GgufConfig
from engine.models.gguf_tensors import with_tensors
from engine.models.model_config import Family, ModelConfig, NotTunedError
from engine.models.own_code import read_config, runs_own_code
from engine.models.parameter_count import with_stored
from engine.models.precision import DType, named_dtype
from engine.models.refusals import check_config, refusal
from engine.models.spec import ModelSpec

_FILES = [
    importlib.import_module(f"{families.__name__}.{each.name}") for each in pkgutil.iter_modules(families.__path__)
]
FAMILIES: dict[str, Family] = {model_type: file.FAMILY for file in _FILES for model_type in file.FAMILY.model_types}
_ARCHITECTURES = {architecture: family for family in FAMILIES.values() for architecture in family.gguf}


def read_spec(folder: Path, trust: bool = False, tensor_dtype: Callable[[], DType | None] | None = None) -> ModelSpec:
    """Reads `config.json` in the folder, or raises StartupError with the reason why the model cannot be served.

    `folder` may also be a GGUF file, whose header alone is read. `trust` lets the Python that comes with the model run.
    A config that names no dtype takes that of the tensors, which `tensor_dtype` finds if they may not be in the folder.
    """
    if is_gguf(folder):
        return _describe_gguf(folder)
    try:
        own_code = runs_own_code(folder, trust)
        config = read_config(folder, own_code)
        scheme = read_scheme(folder)
        dtype = named_dtype(config.dtype, config.get_text_config().dtype)
        dtype = dtype or (tensor_dtype() if tensor_dtype else dtype_in_folder(folder))
        dtype = dtype or ("bfloat16" if scheme else "float32")  # for a plan from a config alone
        return with_stored(_describe(config, str(folder) if own_code else None, dtype), scheme)
    except StartupError:
        raise
    except Exception as error:  # each config class checks its fields in its own way
        detail = " ".join(str(error).split("\n\n")[0].split()) or first_line(error)
        raise StartupError(f"Cannot read the model's config in {folder}: {detail}") from error


def read_spec_as_encoder(config: Any, dtype: DType = "float32") -> ModelSpec | None:
    """Of a causal model in a tuned family, whatever follows its last layer. None for any other."""
    config = copy.deepcopy(config)
    config.architectures, config.tie_word_embeddings = None, True
    if config.model_type not in FAMILIES:
        return None
    try:
        spec = _describe(config, None, dtype)
    except StartupError:
        return None
    return None if spec.generic or spec.logit_scale != 1 or spec.logit_cap else spec


def _describe_gguf(path: Path) -> ModelSpec:
    header = read_header(path)
    kind, architecture = (header.metadata.get(f"general.{key}") for key in ("type", "architecture"))
    if kind == "mmproj" or architecture == "clip":
        raise StartupError(f"{path} holds only a model's part for images or audio (an mmproj). Name the model's file.")
    if kind in ("adapter", "imatrix"):
        what = "a LoRA adapter" if kind == "adapter" else "an importance matrix"
        raise StartupError(f"{path} is {what}, and not a model.")
    if not isinstance(architecture, str):
        raise StartupError(f"{path} is not a model: its header names no architecture.")
    if (family := _ARCHITECTURES.get(architecture)) is None:
        raise StartupError(
            f"Cannot serve {path}: its architecture is {architecture[:64]!r}, and a GGUF must have one of "
            f"{', '.join(sorted(_ARCHITECTURES))}. The model's safetensors may work."
        )
    if not header.tensors:
        raise StartupError(f"{path} is not a model: it has no tensors.")
    file = GgufConfig(header, architecture, family.model_types[0])
    spec = _checked(family.gguf[architecture](file))
    return with_head_tensors(with_tensors(spec, file.model_tensors), file.tensors)


def _checked(spec: ModelSpec) -> ModelSpec:
    for kind in spec.kinds:
        if fault := kind.fault():
            raise refusal(spec.family, fault)
    return spec


def _describe(config: Any, code: str | None, dtype: DType) -> ModelSpec:
    model_type = config.get_text_config().model_type
    family = FAMILIES.get(model_type)
    check_config(config, bool(code), family.layer_types if family else None, bool(family and family.generic_lacks))
    model = ModelConfig(config, family.windows if family else True, code, dtype)
    try:
        if code:
            raise NotTunedError("it runs code of its own")
        if family is None:
            raise NotTunedError(f"{model_type} is not one of the tuned families")
        return _checked(family.describe(model))
    except NotTunedError as reason:
        needed = {family.generic_lacks, *map(family.layer_types.get, model.layer_types)} if family else set()
        if lacking := set(filter(None, needed)):
            raise refusal(model_type, f"{reason}, and the generic path lacks {min(lacking)}") from reason
        return model.generic_spec(str(reason))
