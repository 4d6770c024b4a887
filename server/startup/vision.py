"""Decides whether a model's images are served, and says so if they are not."""

import structlog

from config.errors import StartupError
from config.settings import Settings
from engine.models.spec import ModelSpec
from engine.models.vision.tower import ImageSupport
from server.startup.gguf_files import GgufFiles
from server.startup.hub import ModelFiles


def find_image_support(settings: Settings, files: ModelFiles | GgufFiles, spec: ModelSpec) -> ImageSupport:
    """Reads the model's vision tower, or finds the reason why its images are refused."""
    name = settings.model_names[0]
    if isinstance(files, GgufFiles):
        return ImageSupport(
            refusal=f"{name} is a GGUF, and no mmproj file is read. For images, serve the model's safetensors."
        )
    if "images" not in spec.towers:
        warn_of_towers(files.name, spec.towers)
        return ImageSupport(refusal=f"{name} reads only text.")
    if settings.language_model_only or not settings.limit_mm_per_prompt:
        setting = "language-model-only is set" if settings.language_model_only else "limit-mm-per-prompt is 0"
        return without_images(name, setting)
    from engine.models.vision.reading import PROCESSOR_FILES, read_tower

    # Without the list of its files, a cache that holds either is taken to hold the only one.
    if not spec.generic and (files.is_listed or files.absent(PROCESSOR_FILES) == PROCESSOR_FILES):
        try:
            files.fetch(PROCESSOR_FILES)
        except StartupError as error:
            raise StartupError(f"{error} To serve only its text model, set --language-model-only.") from error
    try:
        if spec.generic:
            raise StartupError("images need the tuned path")
        tower = read_tower(files.folder, settings.max_image_tokens)
    except StartupError as reason:
        warn_of_towers(files.name, spec.towers, f", because {reason}")
        return without_images(name, str(reason))
    if others := [each for each in spec.towers if each != "images"]:
        message = f"{files.name} also takes {' and '.join(others)}, but only text and images are served."
        structlog.get_logger().warning("tower_ignored", message=message, model=files.name, towers=others)
    return ImageSupport(tower, tower.describe())


def without_images(name: str, because: str) -> ImageSupport:
    """The image support of a model that has a vision tower which is not used."""
    return ImageSupport(refusal=f"{name} is served without images, because {because}.")


def warn_of_towers(name: str, towers: tuple[str, ...], why: str = "") -> None:
    """Warns that a model's towers for other media, if it has any, are not served."""
    if towers:
        message = f"{name} also takes {' and '.join(towers)}, but only its text model is served{why}."
        structlog.get_logger().warning("tower_ignored", message=message, model=name, towers=towers)
