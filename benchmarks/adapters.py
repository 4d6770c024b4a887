"""Eight sequences, each with its own adapter of rank 16 on every matrix, against the base without any, in turns.

python -m benchmarks.adapters [MODEL] [settings of `octavo serve`]
"""

import statistics
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.engine_driver import open_engine, random_tokens, read_settings
from engine.core import Engine
from engine.messages import Abort, Submit
from engine.models.adapters.reading import CONFIG, WEIGHTS, adaptable
from engine.models.spec import ModelSpec
from engine.sampling import Sampling
from server.startup.model_set import ModelSet

_SEQUENCES, _RANK, _PROMPT, _STEPS, _ROUNDS = 8, 16, 64, 16, 5


def write_adapter(folder: Path, spec: ModelSpec) -> None:
    tensors = {}
    for pair in adaptable(spec):
        tensors[f"{pair.module}.lora_A.weight"] = torch.randn(_RANK, pair.inputs) * pair.inputs**-0.5
        tensors[f"{pair.module}.lora_B.weight"] = torch.randn(pair.outputs, _RANK) * 0.01
    folder.mkdir()
    save_file(tensors, folder / WEIGHTS)
    (folder / CONFIG).write_text(f'{{"r": {_RANK}}}')


def rates(engine: Engine, adapters: list[int]) -> tuple[float, float]:
    """Tokens a second in reading the prompts, and then in decoding."""
    started = time.perf_counter()
    for adapter in adapters:
        engine.receive(Submit(0, random_tokens(_PROMPT), Sampling(max_tokens=999, temperature=0), adapter=adapter))
    while engine.scheduler.waiting or not all(sequence.generated for sequence in engine.scheduler.running):
        engine.step()
    read = time.perf_counter()
    for _ in range(_STEPS):
        engine.step()
    ended = time.perf_counter()
    engine.receive(Abort(0))
    return len(adapters) * _PROMPT / (read - started), len(adapters) * _STEPS / (ended - read)


def main() -> None:
    settings = read_settings(__doc__).model_copy(update={"speculative": "off"})
    with tempfile.TemporaryDirectory() as temporary:
        spec, folders = (
            ModelSet(settings, serving=False).target.spec,
            [Path(temporary, str(n)) for n in range(_SEQUENCES)],
        )
        for folder in folders:
            write_adapter(folder, spec)
        adapted = open_engine(settings, lora_modules=tuple(f"{folder.name}={folder}" for folder in folders))
    cases = {
        "base": (open_engine(settings), [-1] * _SEQUENCES),
        "8 adapters": (adapted, list(range(_SEQUENCES))),
        "base beside them": (adapted, [-1] * _SEQUENCES),
    }
    rounds = [{name: rates(*case) for name, case in cases.items()} for _ in range(1 + _ROUNDS)][1:]
    for name in cases:
        for place, work in enumerate(("prompts", "decoding")):
            rate = statistics.median(each[name][place] for each in rounds)
            share = statistics.median(each[name][place] / each["base"][place] for each in rounds)
            print(f"{name:18}{work:10}{rate:7.1f} tokens/s  {share:5.0%}")


if __name__ == "__main__":
    with torch.inference_mode():
        main()
