"""The scheduler's and the detokenizer's cost for each token, at the usual size and at ten times it. No model runs.

python -m benchmarks.per_token [MODEL_FOR_ITS_TOKENIZER]
"""

import argparse
import itertools
import random
import time

from cache.layout import AttentionKind, lay_out
from cache.paged import PagedCache
from cache.pool import BlockPool
from engine.execution.step import Drawn, WorkResult
from engine.messages import Submit
from engine.sampling import Sampling
from engine.scheduling.scheduler import Scheduler
from server.startup.hub import fetch_model
from server.startup.tokenizer_files import load_tokenizer
from server.text.choice_text import Detokenizer, StopStrings
from server.text.tokenizer import Tokenizer

SEQUENCES = (32, 320)
REPLY_TOKENS = (128, 1280)
PROMPT_TOKENS = 32
STEP_TOKENS = 512
TRIES = 3


class EndlessMemory:
    """Stands in for the cache's storage, and always has room."""

    def grow(self, blocks: int, insist: bool) -> bool:
        return True


def schedule(texts: list[list[int]]) -> float:
    """Seconds in the scheduler, with its block accounting, to run all the sequences at once and make these texts."""
    layout = lay_out([AttentionKind(token_bytes=1280)] * 32, len(texts[0]), STEP_TOKENS)
    scheduler = Scheduler(PagedCache(layout, BlockPool(None, 64, EndlessMemory())), len(texts), STEP_TOKENS)
    for request, text in enumerate(texts):
        scheduler.submit(Submit(request, text[:PROMPT_TOKENS], Sampling(max_tokens=len(text) - PROMPT_TOKENS)))
    spent = 0.0
    while scheduler.running or scheduler.waiting:
        spent -= time.process_time()
        step = scheduler.schedule()
        spent += time.process_time()
        results = [
            WorkResult({choice: Drawn([texts[w.request][w.start + len(w.tokens)]]) for choice in w.choices})
            for w in step.to_step().works
        ]
        spent -= time.process_time()
        _, failures = scheduler.commit(step, results)
        spent += time.process_time()
        assert not failures, failures
    return spent


def detokenize(texts: list[list[int]], tokenizer: Tokenizer) -> float:
    """Seconds to turn the replies into text, a token of each in turn, while watching for a stop string."""
    streams = [(Detokenizer(tokenizer, True, False), StopStrings(("\n\nUser:",), False), text) for text in texts]
    started = time.process_time()
    for position in range(PROMPT_TOKENS, len(texts[0])):
        for detokenizer, stops, text in streams:
            stops.push(detokenizer.push(text[position]))
    return time.process_time() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = load_tokenizer(fetch_model(parser.parse_args().model, weights=False))
    rng = random.Random(0)
    print(f"Microseconds for each output token, the best of {TRIES}\nsequences  tokens  scheduler  detokenizer")
    for sequences, tokens in itertools.product(SEQUENCES, REPLY_TOKENS):
        texts = [rng.choices(range(tokenizer.size), k=PROMPT_TOKENS + tokens) for _ in range(sequences)]
        scale = 1e6 / (sequences * tokens)
        scheduling = scale * min(schedule(texts) for _ in range(TRIES))
        decoding = scale * min(detokenize(texts, tokenizer) for _ in range(TRIES))
        print(f"{sequences:9}  {tokens:6}  {scheduling:9.2f}  {decoding:11.2f}", flush=True)


if __name__ == "__main__":
    main()
