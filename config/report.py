"""Tells the operator which settings took effect, and what was passed over."""

import json

import structlog

from config.loading import LoadedSettings, nearest_variable
from config.models_file import OF_ONE_MODEL
from config.settings import Settings, dashed, variable
from config.vllm_command import UnneededFlag

_TEMPLATE_CHARACTERS = 60


def log_ignored_settings(loaded: LoadedSettings) -> None:
    """Warns of each variable, setting and line of `.env` that has no effect."""
    log = structlog.get_logger()
    if loaded.injected_port is not None:
        port = loaded.settings.port
        using = f"port {port}" if port else "any free port"
        log.warning(
            "setting_ignored",
            message=f"Ignoring OCTAVO_PORT={loaded.injected_port!r}, a Kubernetes service address; using {using}.",
            setting=variable("port"),
            value=loaded.injected_port,
            using=port,
        )
    for name in OF_ONE_MODEL:
        if loaded.settings.models and name in loaded.sources:
            source = loaded.sources[name]
            message = f"Ignoring {dashed(name)} (from {source}), since each model takes it from its table in models."
            log.warning("setting_ignored", message=message, setting=variable(name), using=None)
    for unknown in loaded.unknown:  # never with its value, which may be a key
        nearest = nearest_variable(unknown.name)
        advice = f"Did you mean {nearest}?" if nearest else "`octavo serve --help` lists the settings."
        message = f"Ignoring {unknown.name} in {unknown.place}, which is not a setting. {advice}"
        log.warning("setting_unknown", message=message, setting=unknown.name, source=unknown.place, nearest=nearest)
    for line in loaded.skipped_lines:
        log.warning("env_line_ignored", message=f"Ignoring line {line} of .env, which is not NAME=value.", line=line)


def log_unneeded_flags(unneeded: list[UnneededFlag]) -> None:
    """Logs each of vLLM's flags that has no effect here, with the reason."""
    for each in unneeded:
        message = f"{each.flag} is not needed: {each.reason}."
        structlog.get_logger().info("flag_not_needed", message=message, flag=each.flag)


def log_tensor_parallel(settings: Settings) -> None:
    """Says what a tensor-parallel size above 1 gives, which is not what it gives in vLLM."""
    if settings.tensor_parallel_size > 1:
        message = (
            f"tensor-parallel-size {settings.tensor_parallel_size} gives {settings.stage_count} pipeline stages: "
            "each device runs whole layers, and no matrix is split between devices."
        )
        structlog.get_logger().info("tensor_parallel_as_stages", message=message, stages=settings.stage_count)


def log_changed_settings(loaded: LoadedSettings) -> None:
    """Logs each setting that is not at its default, with its source."""
    defaults = Settings()
    for name in Settings.model_fields:
        if getattr(loaded.settings, name) == getattr(defaults, name):
            continue
        value = _value_for_log(loaded.settings, name)
        source = loaded.sources[name]
        text = value if isinstance(value, str) else json.dumps(value)
        # The memory plan may yet replace a slab size, and says so itself.
        verb = "is given as" if name == "paged_slab_blocks" else "is"
        message = f"{dashed(name)} {verb} {text} (from {source})."
        structlog.get_logger().info("setting", message=message, setting=dashed(name), value=value, source=source)


def _value_for_log(settings: Settings, name: str) -> object:
    """A setting's value, with keys only counted and a long template shortened."""
    value = getattr(settings, name)
    if name == "api_key":
        return "1 hidden key" if len(value) == 1 else f"{len(value)} hidden keys"
    if name == "chat_template" and len(value) > _TEMPLATE_CHARACTERS:
        return f"{value[:_TEMPLATE_CHARACTERS]}... ({len(value)} characters)"
    return value
