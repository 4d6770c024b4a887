"""Writes Octavo's events and the libraries' records to standard error in one format.

An event is logged as `structlog.get_logger().info("event_name", message="A sentence.", field=value)`.
"""

import json
import logging
import re
import sys
from typing import Any

import structlog
from structlog.typing import EventDict, Processor

from config.settings import Settings

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_BARE = re.compile(r"[\w./:@+-]+")
_kept_warnings: list[EventDict] = []
_starting = True


def startup_warnings() -> list[dict[str, Any]]:
    """The warnings that this process logged before the first call."""
    global _starting
    _starting = False
    return [dict(event) for event in _kept_warnings]


def _keep_warning(_logger: Any, method: str, event: EventDict) -> EventDict:
    if _starting and method == "warning" and event["event"] != "library_log":
        _kept_warnings.append(dict(event))
    return event


class _RootOnlyLogger(logging.Logger):
    """transformers, huggingface_hub and torch attach handlers of their own on import, which may come later."""

    def callHandlers(self, record: logging.LogRecord) -> None:  # noqa: N802
        logging.root.callHandlers(record)


class _Forwarder(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            structlog.get_logger().log(
                min(record.levelno // 10 * 10, logging.CRITICAL),
                "library_log",
                message=record.getMessage().strip(),
                logger=record.name,
                exc_info=record.exc_info,
            )
        except Exception:
            self.handleError(record)


def configure_logs(settings: Settings) -> None:
    level = logging.getLevelNamesMapping()[settings.log_level.upper()]
    renderer: Processor = structlog.processors.JSONRenderer() if settings.log_format == "json" else _render_console
    structlog.configure(
        processors=[
            _keep_warning,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,  # without local variables, which may hold prompts
            renderer,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        # One write for each line, so that the lines of the two processes never mix.
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
    logging.setLoggerClass(_RootOnlyLogger)
    for logger in logging.root.manager.loggerDict.values():
        if isinstance(logger, logging.Logger):
            logger.handlers.clear()
            logger.propagate = True
    # Below warnings, libraries log every HTTP request with its headers.
    logging.basicConfig(handlers=[_Forwarder(max(level, logging.INFO))], level=logging.WARNING, force=True)
    logging.captureWarnings(True)


def _render_console(_logger: Any, _method: str, event: EventDict) -> str:
    time, level, name = event.pop("timestamp")[:19], event.pop("level"), event.pop("event")
    message, traceback = event.pop("message", ""), event.pop("exception", None)
    fields = "".join(f" {key}={_field_text(value)}" for key, value in event.items())
    line = f"{time}Z {level:<7} {message}  [{name}{fields}]"
    line = _CONTROL.sub(lambda match: ascii(match[0])[1:-1], line)  # no value can forge a line or move the cursor
    return f"{line}\n{traceback}" if traceback else line


def _field_text(value: object) -> str:
    if isinstance(value, str) and _BARE.fullmatch(value):
        return value
    return json.dumps(value, default=str, ensure_ascii=False)
