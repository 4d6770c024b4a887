"""An installed Octavo, run away from the checkout."""

import re
import sys
import sysconfig
from pathlib import Path

from tests.deploy.files import ROOT, run
from tests.e2e.live import LiveServer


class CommandServer(LiveServer):
    """Started by a whole command line of the caller's, in exactly the environment given."""

    def __init__(self, command, env, cwd):
        super().__init__(cwd=cwd)
        self._command = list(map(str, command))
        self._env = env | {"OCTAVO_LOG_FORMAT": "json"}


def make_venv(folder):
    """Borrows our dependencies. A folder named in a .pth file has its own .pth files ignored, and so the checkout."""
    run(sys.executable, "-m", "venv", folder)
    [packages] = folder.glob("lib/*/site-packages")
    borrowed = folder / "borrowed"
    borrowed.mkdir()
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if not re.search("octavo|^engine$|^pip$|^pip-", path.name):
            (borrowed / path.name).symlink_to(path)
    (packages / "borrowed.pth").write_text(str(borrowed))
    return folder / "bin"


def check_serving(server, backend):
    assert server.events("backend_ready")[0]["backend"] == backend
    question = [{"role": "user", "content": "What is the capital of France?"}]
    reply = server.post("/v1/chat/completions", messages=question, temperature=0, max_tokens=12)
    assert "Paris" in reply["choices"][0]["message"]["content"]
    for path in (ROOT / "server/web").iterdir():
        assert server.http.get("/" if path.name == "index.html" else f"/static/{path.name}").status_code == 200
