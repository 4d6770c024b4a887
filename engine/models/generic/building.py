"""Has transformers build a model: on the meta device to count its parameters, or with its weights."""

import copy
import json
import re
from logging import ERROR
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.utils import logging

from config.errors import StartupError, first_line
from engine.models.checkpoints.quantization.reading import CONFIG_KEYS
from engine.models.checkpoints.quantization.scheme import MatrixSize
from engine.models.checkpoints.safetensors import Safetensors
from engine.models.generic.naming import Naming
from engine.models.generic.packing import ReadParts, matrices
from engine.models.generic.quantized import scale_activations, split_checkpoint
from engine.models.own_code import MODEL_CLASS
from engine.models.refusals import refusal


def parse_config(text: str, code: str | None) -> Any:
    """`code`, here and below, is the folder with the model's own Python, if that is to run."""
    logging.set_verbosity(ERROR)  # what matters in its reports, we check and say ourselves
    logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    if code:
        config = AutoConfig.from_pretrained(code, trust_remote_code=True)
    else:
        config = AutoConfig.for_model(**json.loads(text, object_hook=_special_float))
    for key in CONFIG_KEYS:  # or transformers would bring in its own quantizers
        vars(config).pop(key, None)
    return config


def count_on_meta(config_text: str, code: str | None) -> tuple[int, int, list[MatrixSize]]:
    model = empty_model(parse_config(config_text, code), code)
    packed = sum(parameter.numel() for parameter in {matrix.parameter for matrix in matrices(model)})
    return packed, sum(parameter.numel() for parameter in model.parameters()) - packed, list(Naming(model).sizes())


def load_pretrained(
    config: Any, folder: Path, dtype: torch.dtype, code: str | None, renames: dict[str, str] | None = None
) -> tuple[Any, dict[torch.Tensor, ReadParts]]:
    """The text model alone, with weights in `dtype`, which map the checkpoint's files where that has the same.

    Its quantized matrices are only stand-ins, and each comes with the way to read it. `renames` maps patterns in
    the checkpoint's names to the model's.
    """
    kind, checkpoint = _model_class(config, code), Safetensors(folder)
    renames = dict(renames or {})
    if "language_model" in (embeddings := checkpoint.find("embed_tokens.weight") or ""):
        renames[f"^{re.escape(embeddings.removesuffix('embed_tokens.weight'))}"] = f"{kind.base_model_prefix}."
        renames[r"^language_model\.lm_head\."] = "lm_head."
    tensors, readers = None, dict[str, ReadParts]()
    if checkpoint.quantized:
        tensors, readers = split_checkpoint(empty_model(config, code), checkpoint, folder, renames, dtype)
    try:
        model, report = kind.from_pretrained(
            folder if tensors is None else None,
            state_dict=tensors,
            config=config,
            dtype=dtype,
            attn_implementation="eager",
            key_mapping=renames or None,
            use_safetensors=True,
            trust_remote_code=False,  # or it may import the folder's own way to generate
            ignore_mismatched_sizes=True,  # only so that the report names them
            output_loading_info=True,
        )
    except Exception as error:
        raise refusal(config.model_type, f"transformers cannot load it ({first_line(error)})") from error
    if report["missing_keys"]:  # transformers fills them with random numbers
        raise StartupError(f"The checkpoint in {folder} has no tensor named {min(report['missing_keys'])}.")
    if report["mismatched_keys"]:
        name, stored, implied = min(report["mismatched_keys"])
        raise StartupError(f"{name} has the shape {list(stored)}, but the config implies {list(implied)}.")
    scale_activations(model, checkpoint)
    return model.eval().requires_grad_(False), {model.get_parameter(name): read for name, read in readers.items()}


def empty_model(config: Any, code: str | None) -> Any:
    kind = _model_class(config, code)
    try:
        with torch.device("meta"):
            return kind(copy.deepcopy(config))
    except Exception as error:
        raise refusal(config.model_type, f"transformers cannot build it ({first_line(error)})") from error


def _model_class(config: Any, code: str | None) -> Any:
    kind: Any = _own_class(config, code) if code else MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if not kind._can_set_attn_implementation():
        whose = "own code" if code else "code in transformers"
        raise refusal(config.model_type, f"its {whose} does not let paged attention replace its own")
    return kind


def _own_class(config: Any, code: str) -> Any:
    try:
        kind = get_class_from_dynamic_module(config.auto_map[MODEL_CLASS], code)
    except Exception as error:
        raise refusal(config.model_type, f"its own code cannot be imported ({first_line(error)})") from error
    if not (isinstance(kind, type) and issubclass(kind, PreTrainedModel)):
        raise refusal(config.model_type, "its own class is not a transformers model")
    return kind


def _special_float(entry: dict[str, Any]) -> Any:
    """transformers writes infinity as an object, which is valid JSON."""
    return float(entry["__float__"]) if entry.keys() == {"__float__"} else entry
