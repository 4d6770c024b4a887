import argparse
import os
from pathlib import Path

import pytest

from config.flags import add_flags, spell_out_switches
from config.loading import read_settings


@pytest.fixture
def read(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def read(*flags, dotenv=None, **variables):
        for name in [name for name in os.environ if name.upper().startswith("OCTAVO_")]:
            monkeypatch.delenv(name)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        if dotenv is not None:
            Path(".env").write_bytes(dotenv if isinstance(dotenv, bytes) else dotenv.encode())
        parser = argparse.ArgumentParser()
        add_flags(parser)
        return read_settings(parser.parse_args(spell_out_switches(flags)))

    return read


@pytest.fixture
def load(read):
    return lambda *flags, **sources: read(*flags, **sources).settings
