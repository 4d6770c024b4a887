"""The bytes that each stage of a pipeline is sent for a step, and the time that the step spends between stages.

python -m benchmarks.hops MODEL --pipeline-parallel-size N [the other flags of `octavo serve`]

One step is in flight at a time, so none waits for another. Its time between stages is all that is left of its round
trip after the stages' own, and is shared out over its N hops: N - 1 with rows, and the way back with the tokens.
"""

import statistics
import sys
import time
from typing import NamedTuple

import torch

from benchmarks.engine_driver import open_engine, random_tokens, read_settings
from engine.core import Engine
from engine.execution.orders import StageReport
from engine.execution.pipeline import Pipeline
from engine.messages import Submit
from engine.sampling import Sampling

_DECODES = 30
_PROMPTS = 5
_CONTEXT = 32  # tokens before a decoding sequence's first


class Trip(NamedTuple):
    """One step's way through the stages and back."""

    rows: int
    seconds: float
    reports: tuple[StageReport, ...]


def take_step(engine: Engine, pipeline: Pipeline) -> Trip:
    schedule = engine.scheduler.schedule()
    step = schedule.to_step()
    started = time.perf_counter()
    launched = engine.generation.runner.launch(step, None)
    launched.draw({}, {}, ())
    results = launched.collect(())
    seconds = time.perf_counter() - started
    engine.scheduler.commit(schedule, results)
    pipeline.note_commit()
    return Trip(schedule.tokens, seconds, pipeline.reports)


def trips(engine: Engine, pipeline: Pipeline, sequences: int, prompt_tokens: int, max_tokens: int) -> list[Trip]:
    """The steps that it takes to serve so many like requests."""
    for request in range(sequences):
        engine.receive(Submit(request, random_tokens(prompt_tokens), Sampling(max_tokens=max_tokens, temperature=0.0)))
    taken = []
    while engine.busy:
        taken.append(take_step(engine, pipeline))
    return taken


def print_row(name: str, rows: int, taken: list[Trip]) -> None:
    """Prints the medians of the steps that had so many rows."""
    taken = [trip for trip in taken if trip.rows == rows]
    by_stage = list(zip(*(trip.reports for trip in taken), strict=True))
    sizes = [f"{statistics.median_low(each.received_bytes for each in own):,}" for own in by_stage[1:]]
    times = [f"{1000 * statistics.median(each.seconds for each in own):.1f}" for own in by_stage]
    between = statistics.median(trip.seconds - sum(each.seconds for each in trip.reports) for trip in taken)
    print(f"| {name} | {rows} | {' + '.join(sizes)} | {' + '.join(times)} | {1000 * between / len(by_stage):.2f} |")


@torch.inference_mode()
def main() -> None:
    engine = open_engine(read_settings(__doc__), speculative="off")
    pipeline = engine.executor
    if not isinstance(pipeline, Pipeline):
        sys.exit("There is only one stage. Pass --pipeline-parallel-size.")
    print("| Step | Rows | Bytes to each later stage | ms in each stage | ms for a hop |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for sequences in (1, 16):
        print_row("Decoding", sequences, trips(engine, pipeline, sequences, _CONTEXT, _DECODES))
    for rows in (128, engine.plan.step_tokens):
        print_row("A prompt", rows, [trip for _ in range(_PROMPTS) for trip in trips(engine, pipeline, 1, rows, 1)])


if __name__ == "__main__":
    main()
