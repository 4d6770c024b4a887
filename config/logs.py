"""Writes Octavo's events and the libraries' records to standard error in one format.

An event is logged as `structlog.get_logger().info("event_name", message="A sentence.", field=value)`.
"""

import atexit
import functools
import json
import logging
import re
import sys
import threading
from typing import Any

import structlog
from structlog.typing import EventDict, Processor

from config.log_writer import LogWriter
from config.settings import Settings

_BARE = re.compile(r"[\w./:@+-]+")
_kept_warnings: list[EventDict] = []
_starting = True
_renderers: list[Processor] = []


@functools.cache
def log_writer() -> LogWriter:
    """Returns the writer through which this process writes all of its standard error."""
    # A process that starts without that has no sys.stderr, and its descriptor 2 may be any file.
    writer = LogWriter(-1 if sys.stderr is None else 2, _dropped_lines_notice)
    atexit.register(writer.flush)
    return writer


def _dropped_lines_notice(count: int, cause: str) -> str:
    """The line of the log that says how many were dropped, and why."""
    subject = "1 line of the log was" if count == 1 else f"{count} lines of the log were"
    message = f"{subject} dropped, because {cause}."
    event: Any = {"event": "log_lines_dropped", "message": message, "lines": count}
    for render in _renderers:
        event = render(None, "warning", event)
    return str(event)


def startup_warnings() -> list[dict[str, Any]]:
    """Returns the warnings that this process logged while it started. The first call ends the start."""
    global _starting
    _starting = False
    return [dict(event) for event in _kept_warnings]


def _keep_warning(_logger: Any, method: str, event: EventDict) -> EventDict:
    """A structlog processor that remembers warnings for `startup_warnings`."""
    if _starting and method == "warning" and event["event"] != "library_log":
        _kept_warnings.append(dict(event))
    return event


class _RootOnlyLogger(logging.Logger):
    """A logger that passes its records to the root's handlers alone.

    transformers, huggingface_hub and torch attach handlers of their own on import, which may come later.
    """

    def callHandlers(self, record: logging.LogRecord) -> None:  # noqa: N802
        logging.root.callHandlers(record)


class _Forwarder(logging.Handler):
    """Logs the libraries' records as `library_log` events."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            structlog.get_logger().log(
                min(record.levelno // 10 * 10, logging.CRITICAL),  # structlog knows only the standard levels
                "library_log",
                message=record.getMessage().strip(),
                logger=record.name,
                exc_info=record.exc_info,
            )
        except Exception:
            self.handleError(record)


def configure_logs(settings: Settings) -> None:
    """Sets the log's format and level, and routes the libraries' logging and warnings into it."""
    level = logging.getLevelNamesMapping()[settings.log_level.upper()]
    renderer: Processor = structlog.processors.JSONRenderer() if settings.log_format == "json" else _render_console
    _renderers[:] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.format_exc_info,  # without local variables, which may hold prompts
        renderer,
    ]
    structlog.configure(
        processors=[structlog.contextvars.merge_contextvars, _keep_warning, *_renderers],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: log_writer(),
    )
    threading.excepthook = log_thread_failure
    logging.setLoggerClass(_RootOnlyLogger)
    for logger in logging.root.manager.loggerDict.values():
        if isinstance(logger, logging.Logger):
            logger.handlers.clear()
            logger.propagate = True
    # Below warnings, libraries log every HTTP request with its headers.
    logging.basicConfig(handlers=[_Forwarder(max(level, logging.INFO))], level=logging.WARNING, force=True)
    logging.captureWarnings(True)


def name_model_in_logs(settings: Settings) -> None:
    """Adds the model's name to all that this thread or task logs from here on, if there are several models."""
    if settings.models:
        structlog.contextvars.bind_contextvars(model_name=settings.model_names[0])


def log_thread_failure(failure: threading.ExceptHookArgs) -> None:
    """Logs the exception that ended a thread. It is the process's `threading.excepthook`."""
    name = failure.thread.name if failure.thread else "unnamed"
    message = f"The background thread {name!r} ended on an internal error."
    structlog.get_logger().error("task_failed", message=message, task=name, exc_info=failure.exc_value)


def _render_console(_logger: Any, _method: str, event: EventDict) -> str:
    """A structlog processor that writes an event as a line for people to read."""
    time = event.pop("timestamp")[:19]  # to the second
    level = event.pop("level")
    name = event.pop("event")
    message = event.pop("message", "")
    traceback = event.pop("exception", None)
    fields = "".join(f" {key}={_field_text(value)}" for key, value in event.items())
    lines = [f"{time}Z {level:<7} {message}  [{name}{fields}]"]
    if traceback:
        lines += traceback.split("\n")
    return "\n".join(map(_printable, lines))


def _printable(text: str) -> str:
    """Escapes unprintable characters, so that no value can forge a line, move the cursor, hide or reverse text."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _field_text(value: object) -> str:
    if isinstance(value, str) and _BARE.fullmatch(value):
        return value
    return json.dumps(value, default=str, ensure_ascii=False)
