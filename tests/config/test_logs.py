"""Logging is global to a process, so each case runs in its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from config.log_writer import LogWriter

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


def test_the_console_escapes_what_would_hide_or_reverse_text_in_tracebacks_too():
    script = r"""
log.error("odd", message="a\u202eb\u2066c\u200bd é世", value="e\u202df", exc_info=ValueError("g\u202eh"))
"""
    line, traceback = logged(script)
    assert line.endswith(r'a\u202eb\u2066c\u200bd é世  [odd value="e\u202df"]')
    assert traceback == r"ValueError: g\u202eh"


def test_a_thread_that_dies_is_logged():
    script = "import threading; (t := threading.Thread(target=lambda: 1 / 0, name='x')).start(); t.join()"
    [event] = map(json.loads, logged(script, log_format="json"))
    assert (event["event"], event["task"]) == ("task_failed", "x") and "ZeroDivisionError" in event["exception"]


def test_a_line_that_a_full_disk_tore_is_ended_and_the_loss_is_told_once_there_is_room(tmp_path):
    script = f"""
import os, resource, signal
from config.logs import log_writer
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
os.dup2(os.open({str(tmp_path / "log")!r}, os.O_WRONLY | os.O_CREAT), 2)
resource.setrlimit(resource.RLIMIT_FSIZE, (20, resource.RLIM_INFINITY))
for _ in range(3):
    log.info("lost", message="Lost.")
while log_writer().dropped < 3:
    log_writer().flush()
resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
log.info("kept", message="Kept.")
"""
    assert logged(script, log_format="json") == []
    torn, *whole = (tmp_path / "log").read_text().splitlines()
    notice, kept = map(json.loads, whole)
    assert (len(torn), notice["event"], notice["lines"], kept["event"]) == (20, "log_lines_dropped", 3, "kept")
    assert "File too large" in notice["message"]


@pytest.mark.parametrize("blocking", [True, False])
def test_an_unread_pipe_holds_nobody_up_and_every_line_is_either_read_or_counted(blocking):
    theirs, ours = os.pipe()
    os.set_blocking(ours, blocking)
    writer = LogWriter(ours, lambda count, cause: f"{count} dropped: {cause}")
    for _ in range(6000):
        writer.write("x" * 1000)
    assert 0 < writer.dropped < 2000
    with open(theirs) as pipe:
        lines = [pipe.readline() for _ in range(6000 - writer.dropped)]
        writer.write("last")
        lines += iter(pipe.readline, "last\n")
    os.close(ours)
    notices = [line.split(maxsplit=1) for line in lines if "dropped" in line]
    assert sum(int(count) for count, _ in notices) == writer.dropped == 6000 - lines.count("x" * 1000 + "\n")
    assert {cause for _, cause in notices} == {"dropped: it was not being read\n"}
