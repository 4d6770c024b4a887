"""Runs `octavo plan`, and the figures of the small model that its tests use."""

from config.settings import Settings
from server.commands.plan import run_plan

BLOCK = 16_384  # 2 layers, keys and values, 2 heads of 32, 32 tokens, 2 bytes
RESERVE = 17_408  # on 2 threads


def printed(capsys, model, as_json, **settings):
    assert run_plan(Settings(model=model, threads=2, **settings), as_json) == 0
    return capsys.readouterr().out
