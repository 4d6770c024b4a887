"""Decoding speed of eight sequences of widely spread lengths, against eight equal ones of the same total.

python -m benchmarks.ragged [MODEL] [any flag of octavo serve]
"""

import time

import torch

from benchmarks.engine_driver import open_engine, random_tokens, read_settings, start_decoding

LENGTHS = {"spread": [8, 24, 56, 104, 192, 384, 768, 1536], "equal": [384] * 8}
STEPS = 60


def main() -> None:
    settings = read_settings(__doc__)
    engines = {name: open_engine(settings, speculative="off") for name in LENGTHS}
    for name, engine in engines.items():
        start_decoding(engine, [random_tokens(length) for length in LENGTHS[name]])
    seconds = dict.fromkeys(engines, 0.0)
    for _ in range(STEPS):  # in turns, so that the machine's noise falls on both alike
        for name, engine in engines.items():
            started = time.perf_counter()
            engine.step()
            seconds[name] += time.perf_counter() - started
    for name, spent in seconds.items():
        print(f"{name:7} {8 * STEPS / spent:.1f} tokens/s")
    print(f"spread / equal: {seconds['equal'] / seconds['spread']:.2f}")


if __name__ == "__main__":
    with torch.inference_mode():
        main()
