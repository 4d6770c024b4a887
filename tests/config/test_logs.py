"""Logging is global to a process, so each case runs in its own."""

import json
import subprocess
import sys
from pathlib import Path

PRELUDE = """
import logging, warnings, structlog
from config.logs import configure_logs
from config.settings import Settings

def like_transformers(name):
    logger = logging.getLogger(name)
    logger.addHandler(logging.StreamHandler())
    logger.propagate = False

log = structlog.get_logger()
like_transformers("early")
"""


def logged(script, **settings):
    program = f"{PRELUDE}\nconfigure_logs(Settings(**{settings!r}))\n{script}"
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=Path(__file__).parents[2], capture_output=True, text=True, check=True
    )
    assert result.stdout == ""
    return result.stderr.splitlines()


def test_every_json_line_is_an_event_with_a_message_whoever_logged_it():
    script = """
log.info("own", message="Ours.", blocks=None)
log.debug("hidden", message="Too low.")
like_transformers("late")
logging.getLogger("early.part").warning("imported %s", "before")
logging.getLogger("late.part").error("imported after", exc_info=ValueError("cause"))
logging.getLogger("httpx").info("chatter")
warnings.warn("deprecated")
"""
    own, early, late, warning = [json.loads(line) for line in logged(script, log_format="json")]
    assert own.items() >= {"event": "own", "message": "Ours.", "blocks": None, "level": "info"}.items()
    assert early.items() >= {"event": "library_log", "message": "imported before", "logger": "early.part"}.items()
    assert (late["level"], late["exception"]) == ("error", "ValueError: cause")
    assert "deprecated" in warning["message"]


def test_a_console_event_is_one_line_whatever_its_values_hold():
    script = r"""
log.info("hidden", message="Too low.")
log.warning("odd", message="a\nb\x1b[2J", value="c\nd", using=3)
"""
    (line,) = logged(script, log_level="warning")
    assert line.endswith(r'warning a\nb\x1b[2J  [odd value="c\nd" using=3]')
