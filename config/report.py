"""Tells the operator which settings took effect, and what was passed over."""

import json

import structlog

from config.loading import Loaded, nearest_variable
from config.models_file import OF_ONE_MODEL
from config.settings import Settings, flag, variable

_TEMPLATE_CHARACTERS = 60


def log_ignored_settings(loaded: Loaded) -> None:
    log, port = structlog.get_logger(), loaded.settings.port
    if loaded.injected_port is not None:
        using = f"port {port}" if port else "any free port"
        log.warning(
            "setting_ignored",
            message=f"Ignoring OCTAVO_PORT={loaded.injected_port!r}, a Kubernetes service address; using {using}.",
            setting=variable("port"),
            value=loaded.injected_port,
            using=port,
        )
    for name in OF_ONE_MODEL if loaded.settings.models else ():
        if source := loaded.sources.get(name):
            message = f"Ignoring {flag(name)[2:]} (from {source}), since each model takes it from its table in models."
            log.warning("setting_ignored", message=message, setting=variable(name), using=None)
    for name, place in loaded.unknown:  # never with its value, which may be a key
        nearest = nearest_variable(name)
        advice = f"Did you mean {nearest}?" if nearest else "`octavo serve --help` lists the settings."
        message = f"Ignoring {name} in {place}, which is not a setting. {advice}"
        log.warning("setting_unknown", message=message, setting=name, source=place, nearest=nearest)
    for line in loaded.skipped_lines:
        log.warning("env_line_ignored", message=f"Ignoring line {line} of .env, which is not NAME=value.", line=line)


def log_unneeded_flags(unneeded: list[tuple[str, str]]) -> None:
    """Each of vLLM's flags with its reason, and never with its value."""
    for name, reason in unneeded:
        structlog.get_logger().info("flag_not_needed", message=f"{name} is not needed: {reason}.", flag=name)


def log_changed_settings(loaded: Loaded) -> None:
    defaults = Settings()
    for name in Settings.model_fields:
        if getattr(loaded.settings, name) != getattr(defaults, name):
            setting, value, source = flag(name)[2:], _shown(loaded.settings, name), loaded.sources[name]
            text = value if isinstance(value, str) else json.dumps(value)
            # The memory plan may yet replace a slab size, and says so itself.
            verb = "is given as" if name == "paged_slab_blocks" else "is"
            message = f"{setting} {verb} {text} (from {source})."
            structlog.get_logger().info("setting", message=message, setting=setting, value=value, source=source)


def _shown(settings: Settings, name: str) -> object:
    value = getattr(settings, name)
    if name == "api_key":
        return f"{len(value)} hidden key{'s' * (len(value) > 1)}"
    if name == "chat_template" and len(value) > _TEMPLATE_CHARACTERS:
        return f"{value[:_TEMPLATE_CHARACTERS]}... ({len(value)} characters)"
    return value
