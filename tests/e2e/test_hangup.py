"""A real server on a terminal of its own, which then goes away."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.e2e.live import OCTAVO, PATIENCE, clean_environment, is_running, wait_until
from tests.e2e.tiny_model import write_tiny_model

ASKED = {"prompt": [5, 6, 7], "max_tokens": 8, "temperature": 0, "structured_outputs": {"regex": "[a-f]{40}"}}
ON_TERMINAL = "import os, sys; os.login_tty(int(sys.argv[1])); os.execv(sys.argv[2], sys.argv[2:])"
HANGS_UP_AT_THE_FIRST_SLOW_IMPORT = """
import os, signal, sys
from server.commands.cli import main
assert "pydantic" not in sys.modules

def hang_up(event, arguments):
    if event == "import" and arguments[0] == "pydantic":
        os.kill(os.getpid(), signal.SIGHUP)
        os._exit(0)

signal.signal(signal.SIGHUP, signal.SIG_DFL)
sys.addaudithook(hang_up)
main()
"""


def descendants(pid):
    children = [int(each) for file in Path(f"/proc/{pid}/task").glob("*/children") for each in file.read_text().split()]
    return children + [each for child in children for each in descendants(child)]


def ignores_hangups(pid):
    ignored = re.search(r"SigIgn:\s*(\w+)", Path(f"/proc/{pid}/status").read_text())[1]
    return bool(int(ignored, 16) >> (signal.SIGHUP - 1) & 1)


@pytest.mark.parametrize(("command", "status"), [("serve", 0), ("ray", 0), ("plan", -signal.SIGHUP)])
def test_only_a_server_ignores_a_hangup_and_it_does_from_before_its_imports(command, status):
    assert subprocess.run([sys.executable, "-c", HANGS_UP_AT_THE_FIRST_SLOW_IMPORT, command]).returncode == status


def test_a_server_outlives_its_terminal_and_still_stops_cleanly(tmp_path):
    terminal, its_end = pty.openpty()
    flags = ["serve", str(write_tiny_model(tmp_path)), "--port", "0", "--log-format", "json", "--threads", "1"]
    command = [sys.executable, "-c", ON_TERMINAL, str(its_end), *OCTAVO, *flags]
    server = subprocess.Popen(command, pass_fds=[its_end], cwd=tmp_path, env=clean_environment())
    os.close(its_end)
    try:
        with open(terminal) as log:
            ready = next(json.loads(line) for line in log if '"event": "ready"' in line)
            url = ready["url"]
            before = httpx.post(f"{url}/v1/completions", json=ASKED, timeout=PATIENCE, trust_env=False).json()
            processes = [server.pid, *descendants(server.pid)]
            assert len(processes) >= 3 and all(map(ignores_hangups, processes))  # with the worker and a helper
        for pid in processes:
            os.kill(pid, signal.SIGHUP)
        with httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as http:
            assert http.post("/v1/completions", json=ASKED).json()["choices"] == before["choices"]
            wait_until(lambda: re.search(r"log_lines_dropped_total\S* [1-9]", http.get("/metrics").text), "a lost line")
        assert is_running(ready["worker_pid"])
        server.terminate()
        assert server.wait(PATIENCE) == 0
    finally:
        server.kill()
        server.wait()
