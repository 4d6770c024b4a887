"""An engine in this process, for benchmarks that look beneath HTTP."""

import argparse
import random

from config.flags import add_flags
from config.loading import load_settings
from config.settings import Settings
from engine.core import Engine
from engine.messages import Submit
from engine.sampling import Sampling
from server.startup.model_set import ModelSet

_ORDINARY_IDS = range(1000, 30000)
_rng = random.Random(0)


def serve_parser(description: str | None) -> argparse.ArgumentParser:
    """A parser that takes the arguments of `octavo serve`."""
    parser = argparse.ArgumentParser(description=description)
    add_flags(parser)
    return parser


def read_settings(description: str | None) -> Settings:
    """Reads the settings from the command line, the environment and `.env`."""
    return load_settings(serve_parser(description).parse_args())


def open_engine(settings: Settings, **changes: object) -> Engine:
    """Loads the model on the CPU, with `changes` made to the settings."""
    settings = settings.model_copy(update={"device": "cpu"} | changes)
    return Engine(settings, ModelSet(settings, serving=True).fetch())


def random_tokens(count: int) -> list[int]:
    return _rng.choices(_ORDINARY_IDS, k=count)


def start_decoding(engine: Engine, prompts: list[list[int]], temperature: float = 0.0) -> None:
    """Submits the prompts as request 0, and steps until all have been read."""
    for seed, prompt in enumerate(prompts):
        sampling = Sampling(max_tokens=999, temperature=temperature, top_p=0.95, seed=seed)
        engine.scheduler.submit(Submit(0, prompt, sampling))
    while engine.scheduler.waiting or not all(sequence.generated for sequence in engine.scheduler.running):
        engine.step()
