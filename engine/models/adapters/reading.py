"""Fits a PEFT adapter's config and tensors to a model, and refuses what would not give peft's results."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
from msgspec.structs import replace

from config.errors import StartupError
from config.text_file import read_text
from engine.models.checkpoints.shards import FLOATS
from engine.models.layers.kind import Matrix
from engine.models.spec import AdapterPair, AdapterSpec, ModelSpec, SourceNames

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
# Options that change what an adapter computes, each with its name for users.
_VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "layer_replication": "replicated layers",
    "target_parameters": "LoRA on experts",
    "trainable_token_indices": "trained tokens",
    "lora_bias": "biases",
}
_CHANGING_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
_FACTOR = re.compile(r"(.+)\.lora_([AB])\.weight")
_TEXT_MODEL = re.compile(r"(?:base_model\.|model\.|language_model\.|text_model\.|backbone\.)*")
_WRAPPER = "base_model.model."  # peft's own, before the model's names


def read_config(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(read_text(folder / CONFIG)))
    except (ValueError, TypeError) as error:
        raise StartupError(f"Its {CONFIG} cannot be read: {error}.") from error


def check_config(config: dict[str, Any], spec: ModelSpec) -> None:
    """Refuses an adapter for what its config shows, before its weights are at hand."""
    if spec.generic:
        raise StartupError(f"Adapters run only on the tuned path, and this model is not: {spec.generic.reason}.")
    if (kind := config.get("peft_type") or "LORA") != "LORA":
        raise StartupError(f"Its peft_type is {kind}, and only LORA is supported.")
    for option, name in _VARIANTS.items():
        if config.get(option):
            raise StartupError(f"It uses {name} ({option}), which is not supported. Merge it into its base first.")
    if str(start := config.get("init_lora_weights")).startswith(_CHANGING_THE_BASE):
        raise StartupError(
            f"Its init_lora_weights is {start}, which changed the base's weights. Save it as plain LoRA, with peft's "
            "path_initial_model_for_weight_conversion."
        )


def read_adapter(name: str, folder: Path, spec: ModelSpec) -> AdapterSpec:
    """Checks the adapter in a folder against a model, and returns where each of its pairs of factors goes."""
    config = read_config(folder)
    file = folder / WEIGHTS
    check_config(config, spec)
    targets = {target.module: target for target in adaptable(spec)}
    pairs = []
    unplaced = []
    for module, shapes in _modules(file).items():
        if target := targets.get(_TEXT_MODEL.sub("", module, 1)):
            pairs.append(_fitted(replace(target, module=module), shapes, config))
        else:
            unplaced.append(module)
    if trained := _trained(file, unplaced):
        raise StartupError(
            f"It adapts {min(trained).removeprefix(_WRAPPER)}, which is not supported, or is not in this {spec.family} "
            "model. An adapter may change the matrices of the text model's layers, but for routers, routed experts "
            "and kv_b_proj."
        )
    return AdapterSpec(name, str(file), tuple(pairs))


def adaptable(spec: ModelSpec) -> Iterator[AdapterPair]:
    """Yields each module that an adapter may change. It has transformers' names, whatever the container of the base."""
    for source in spec.sources or [SourceNames(spec.names, spec.interleaved)]:
        yield from _modules_named(spec, source.names, source.interleaved)


def _modules_named(spec: ModelSpec, names: dict[str, str], interleaved: tuple[str, ...]) -> Iterator[AdapterPair]:
    """Yields the modules that an adapter may change, under one naming of the roles."""
    for at, layer, tensors in spec.modules():
        for key, matrix in tensors.items():
            if not isinstance(matrix, Matrix) or matrix.experts or matrix.use in ("heads", "table"):
                continue
            column = 0
            roles = iter(matrix.rows)
            for module, sizes in matrix.stored(names):
                role_rows = {next(roles): size for size in sizes}
                name = f"layers.{layer}.{module}" if at else module
                yield AdapterPair(
                    name, layer if at else None, key, role_rows, column, matrix.columns, module in interleaved
                )
                column += sum(sizes)


def _modules(file: Path) -> dict[str, dict[str, list[int]]]:
    """Returns the shapes of A and B for each module that the adapter's file has."""
    modules: dict[str, dict[str, list[int]]] = {}
    try:
        with safetensors.safe_open(file, "numpy") as stored:
            for name in stored.keys():  # noqa: SIM118
                tensor = stored.get_slice(name)
                factor = _FACTOR.fullmatch(name)
                if factor is None:
                    raise StartupError(
                        f"It holds {name.removeprefix(_WRAPPER)}, but only LoRA on linear layers is supported, and no "
                        "embeddings, biases or modules_to_save. Merge it into its base first."
                    )
                if tensor.get_dtype() not in FLOATS:
                    raise StartupError(f"Its {name} is stored as {tensor.get_dtype()}, and not as floats.")
                modules.setdefault(factor[1], {})[factor[2]] = tensor.get_shape()
    except (OSError, safetensors.SafetensorError) as error:
        raise StartupError(f"Its {WEIGHTS} cannot be read: {error}") from error
    if not modules:
        raise StartupError(f"Its {WEIGHTS} holds no tensor.")
    return modules


def _trained(file: Path, modules: list[str]) -> list[str]:
    """Returns those of the modules that change anything, since their B is not all zeros.

    Training on text leaves zeros in the B of a vision tower's modules, which peft adapts if their names match.
    """
    tensors = dict(safetensors.deserialize(file.read_bytes())) if modules else {}  # type: ignore[no-untyped-call]
    ups = {module: tensors.get(f"{module}.lora_B.weight") for module in modules}
    return [module for module, up in ups.items() if up is None or any(up["data"])]


def _fitted(target: AdapterPair, shapes: dict[str, list[int]], config: dict[str, Any]) -> AdapterPair:
    """Returns the target with its rank and scale, after checking the shapes of its factors."""
    module = target.module.removeprefix(_WRAPPER)
    try:
        rank = int(_option_for(config.get("rank_pattern"), module, config.get("r", 8)))
        alpha = float(_option_for(config.get("alpha_pattern"), module, config.get("lora_alpha", 8)))
    except (ValueError, TypeError, AttributeError, re.error) as error:
        raise StartupError(f"Its {CONFIG} has a faulty rank or alpha: {error}.") from error
    wanted = {"A": [rank, target.inputs], "B": [target.outputs, rank]}
    if shapes != wanted or rank < 1:
        raise StartupError(
            f"Its A and B for {module} have the shapes {shapes.get('A')} and {shapes.get('B')}, where its config and "
            f"this model imply {wanted['A']} and {wanted['B']}. It may have been trained for another model."
        )
    return replace(target, rank=rank, scale=alpha / (rank**0.5 if config.get("use_rslora") else rank))


def _option_for(patterns: dict[str, Any] | None, module: str, usual: Any) -> Any:
    """Returns the value of the first pattern that matches the end of the module's name, or else `usual`."""
    matching = (value for each, value in (patterns or {}).items() if re.fullmatch(rf"(?:.*\.)?(?:{each})", module))
    return next(matching, usual)
