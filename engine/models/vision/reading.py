"""Finds a checkpoint's vision tower, and fits the text model's spec to it. Needs no torch."""

import importlib
import pkgutil
from pathlib import Path

from msgspec.structs import replace

from config.errors import StartupError, first_line
from engine.models.layers.attention import Attention
from engine.models.own_code import read_config
from engine.models.spec import Layer, ModelSpec
from engine.models.vision import towers
from engine.models.vision.tower import Tower

PROCESSOR_FILES = ["preprocessor_config.json", "processor_config.json"]


def read_tower(folder: Path, most_tokens: int) -> Tower:
    """The text of a StartupError follows "because"."""
    files = [
        importlib.import_module(f"{towers.__name__}.{each.name}") for each in pkgutil.iter_modules(towers.__path__)
    ]
    known: dict[str, type[Tower]] = {name: file.TOWER for file in files for name in file.TOWER.model_types}
    config = read_config(folder)
    if config.model_type not in known:
        raise StartupError(f"the vision tower of {config.model_type} is not supported")
    if not any((folder / file).is_file() for file in PROCESSOR_FILES):
        raise StartupError(f"it has no {PROCESSOR_FILES[0]}")
    try:
        tower = known[config.model_type](config, folder, most_tokens)
        tower.describe()
    except Exception as error:  # each processor checks its options in its own way
        raise StartupError(f"its image processor cannot be used ({first_line(error)})") from error
    return tower


def with_tower(spec: ModelSpec, tower: Tower) -> ModelSpec:
    def fitted(layer: Layer, layer_type: str) -> Layer:
        if isinstance(layer.mixer, Attention) and tower.looks_both_ways(layer_type):
            return replace(layer, mixer=replace(layer.mixer, both_ways=True))
        return layer

    vision = tower.describe()
    layers = tuple(map(fitted, spec.layers, tower.config.text_config.layer_types)) if vision.together else spec.layers
    return replace(spec, vision=vision, layers=layers)
