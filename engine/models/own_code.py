"""Decides whether a model needs the Python that comes with it, which runs only under trust-remote-code."""

from pathlib import Path
from typing import Any

import structlog

from config.errors import StartupError

MODEL_CLASS = "AutoModelForCausalLM"
_READ_AS = {"kimi_k2": "deepseek_v3"}  # whose own code is a copy of another family's


def untrusted(what: str) -> StartupError:
    return StartupError(
        f"{what} needs code of its own, which Octavo runs only with --trust-remote-code. Read that code first."
    )


def read_config(folder: Path, own_code: bool = False) -> Any:
    from transformers import AutoConfig, PreTrainedConfig

    stored: dict[str, Any] = PreTrainedConfig.get_config_dict(folder)[0]
    if not own_code and (family := _READ_AS.get(stored.get("model_type", ""))):
        return AutoConfig.for_model(**stored | {"model_type": family})
    return AutoConfig.from_pretrained(folder, trust_remote_code=own_code)


def runs_own_code(folder: Path, trust: bool) -> bool:
    """Many models still carry code that transformers has since taken in. Its copy is used, and needs no trust."""
    from transformers import CONFIG_MAPPING, PreTrainedConfig

    config: dict[str, Any] = PreTrainedConfig.get_config_dict(folder)[0]
    if not (classes := config.get("auto_map")):
        return False
    named = config.get("model_type", "unnamed")
    if (family := _READ_AS.get(named, named)) not in CONFIG_MAPPING:
        if not trust:
            raise untrusted(f"The {family} model in {folder}")
        return True
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    own = classes.get(MODEL_CLASS, "").rpartition(".")[2]
    if own in ("", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(family)):
        return False
    if not trust:
        message = f"The model's own class {own} runs only with --trust-remote-code, so it is read as a plain {family}."
        structlog.get_logger().warning("own_code_ignored", message=message, model_class=own, family=family)
    return trust
