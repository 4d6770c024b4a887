"""Follows the Dockerfile without an engine: as an unprivileged user, with its folders moved under one of ours."""

import json
import os
import re
import shutil
from dataclasses import dataclass, field

import pathspec

from tests.deploy.files import DOCKER, ROOT, checkout_files, copy_files, run
from tests.e2e.live import clean_environment

_NOBODY = 65534
_FOLDERS = re.compile(r"(?<![\w/.])/(?=build\b|opt/octavo|models\b|home/octavo)")
_NEEDS_ROOT = ("apt-get ", "useradd ")
UNPRIVILEGED = (
    ["/usr/bin/setpriv", f"--reuid={_NOBODY}", f"--regid={_NOBODY}", "--clear-groups"] if os.geteuid() == 0 else []
)


def instructions(stage):
    """The (keyword, rest) pairs that make a stage, those of its ancestors first."""
    text = re.sub(r"(?m)^#.*\n", "", (DOCKER / "Dockerfile").read_text()).replace("\\\n", "")
    stages = {}
    for keyword, rest in (line.split(None, 1) for line in text.splitlines() if line):
        if keyword == "FROM":
            parent, _, name = rest.split()
            current = stages[name] = list(stages.get(parent, []))
        else:
            current.append((keyword, rest))
    return stages[stage]


@dataclass
class Stage:
    env: dict
    folder: str = "/"
    commands: dict = field(default_factory=dict)  # by keyword


class Builder:
    """The stages share `root`, so a copy between two of them, which must keep its path, moves nothing."""

    def __init__(self, root, python, arguments):
        self.root, self._arguments, self._stages = root, arguments, {}
        ignored = pathspec.GitIgnoreSpec.from_lines((ROOT / ".dockerignore").read_text().splitlines())
        self._context = [name for name in checkout_files() if not ignored.match_file(name)]
        for folder in ("bin", "models", "home/octavo"):  # what the base image and useradd provide
            (root / folder).mkdir(parents=True)
        (root / "bin/python").symlink_to(python)
        kept = {name: value for name, value in clean_environment().items() if not name.startswith("XDG_")}
        self._env = kept | {"PATH": f"{root}/bin:/usr/bin:/bin", "HOME": f"{root}/home/octavo"}

    def build(self, name):
        if name not in self._stages:
            stage = self._stages[name] = Stage(dict(self._env))
            for keyword, rest in instructions(name):
                self._follow(stage, keyword, _FOLDERS.sub(f"{self.root}/", rest))
        return self._stages[name]

    def _follow(self, stage, keyword, rest):
        if keyword in ("ENV", "ARG"):
            for name, value in (pair.split("=", 1) for pair in rest.split()):
                stage.env[name] = self._arguments.get(name, value.replace("$PATH", stage.env["PATH"]))
        elif keyword == "WORKDIR":
            stage.folder = rest
        elif keyword == "COPY":
            self._copy(*rest.split())
        elif keyword == "RUN":
            if not rest.startswith(_NEEDS_ROOT):
                run(*UNPRIVILEGED, "sh", "-c", rest, env=stage.env, cwd=stage.folder)
        elif keyword in ("ENTRYPOINT", "CMD", "HEALTHCHECK"):
            stage.commands[keyword] = json.loads(rest[rest.index("[") :])
        else:
            assert keyword in ("EXPOSE", "USER"), f"{keyword} cannot be followed"

    def _copy(self, *words):
        *option, source, target = words
        if option:
            assert source == target
            self.build(option[0].removeprefix("--from="))
            return
        assert source == "." or source in self._context, f".dockerignore leaves {source} out"
        copy_files(self._context if source == "." else [source], self.root / target)
        if UNPRIVILEGED:
            run("chown", "-hR", f"{_NOBODY}:{_NOBODY}", self.root)

    def drop_build_stages(self):
        shutil.rmtree(self.root / "build")
