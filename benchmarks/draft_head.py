"""One user's speed with drafts from the model's MTP head, against the same engine without any.

python -m benchmarks.draft_head MODEL [any flag of octavo serve]

The workload is `solo`: prompts of 32 tokens and greedy replies of 128, one at a time, with the prompts' time counted.
The engines step in turns, so that the machine's noise falls on all alike.

The model may have random weights, and a random head is never right. So every token and draft is computed and drawn as
in serving, and then THE RESULT OF THE DRAW IS REPLACED:

- The model's tokens follow a made-up text, whose ids are spread as those of English prose are in Qwen's vocabulary.
  That decides how much of the vocabulary the head drafts from.
- At a random 70% of the positions a draft is that text's token, and at the others a wrong one.
- The last line is a stricter case: of those 70%, all that lie outside the head's part of the vocabulary are lost too.
"""

import random
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from benchmarks.engine_driver import read_settings
from config.settings import Settings
from engine.core import Engine
from engine.kernels.interface import Draw
from engine.messages import Submit
from engine.sampling import Logprob, Sampling
from server.startup.model_set import ModelSet

ACCEPTANCE = 0.7
PROMPT = 32
REPLY = 128
REQUESTS = 4
# The share of the tokens of prose.txt that lie below each id, in Qwen3's vocabulary.
_SHARES = {0: 0.0, 1024: 0.484, 4096: 0.714, 8192: 0.81, 16384: 0.89, 32768: 0.946, 65536: 0.985, 98304: 1.0}


def made_up_text(seed: int) -> list[int]:
    """Random token ids for a prompt and its reply, spread as those of English prose are."""
    shares = np.random.default_rng(seed).random(PROMPT + REPLY)
    return [int(token) for token in np.interp(shares, list(_SHARES.values()), list(_SHARES))]


@dataclass
class Run:
    """One engine and its tally. It wraps the engine's draws and its drafter, to replace what is drawn."""

    name: str
    engine: Engine
    strict: bool = False
    seconds: float = 0.0
    tokens: int = 0
    steps: int = 0
    right: int = 0  # of the drafts whose forerunners were all right
    checked: int = 0
    _text: list[int] = field(default_factory=list)
    _guessed: set[int] = field(default_factory=set)  # the positions at which a draft is right
    _drafted: int = 0  # in this step
    _drawn: int = 0
    _drafting: bool = False

    def __post_init__(self) -> None:
        backend: Any = self.engine.backend
        executor: Any = self.engine.executor
        drafter = executor.draft_runner
        self._draw = backend.draw
        backend.draw = self._replaced_draw
        if drafter is not None:
            self._drafter = drafter
            executor.draft_runner = self

    def fill(self, works: Any, unread: Any) -> Any:
        self._drafting = True
        filled = self._drafter.fill(works, unread)
        self._drafting = False
        return filled

    def step(self) -> None:
        """Times one step, after submitting the next request if the last has ended."""
        if not self.engine.busy:
            seed = self.tokens // REPLY
            self._text = made_up_text(seed)
            self._guessed = set(random.Random(seed).sample(range(PROMPT, PROMPT + REPLY), round(ACCEPTANCE * REPLY)))
            self.engine.receive(Submit(0, self._text[:PROMPT], Sampling(max_tokens=REPLY, temperature=0.0)))
        before = self.engine.stats()
        self._drafted = 0
        self._drawn = 0
        started = time.perf_counter()
        step = self.engine.step()
        self.seconds += time.perf_counter() - started
        assert not step.failures, step.failures
        self.tokens += sum(len(output.tokens) for output in step.outputs)
        accepted = step.stats.accepted_draft_tokens - before.accepted_draft_tokens
        self.steps += 1
        self.right += accepted
        self.checked += min(accepted + 1, step.stats.draft_tokens - before.draft_tokens)

    def _replaced_draw(
        self, logits: torch.Tensor, vocabulary: int, draws: list[Draw]
    ) -> list[tuple[int, Logprob | None]]:
        """Draws as usual, for the cost, and then returns the made-up text's token, or a wrong draft."""
        [_] = self._draw(logits, vocabulary, draws)
        at = PROMPT + self.tokens % REPLY
        if not self._drafting:
            self._drawn += 1
            return [(self._text[at + self._drawn - 1], None)]
        at += self._drafted
        self._drafted += 1
        token = self._text[at]
        right = at in self._guessed and not (self.strict and token >= vocabulary)
        return [(token if right else token ^ 1, None)]


def open_engine(settings: Settings, speculative: str) -> Engine:
    """Opens an engine that draws from the model's whole vocabulary.

    A model with random weights may have borrowed a smaller tokenizer, which would make each draw cheaper.
    """
    settings = settings.model_copy(update={"device": "cpu", "speculative": speculative})
    start = ModelSet(settings, serving=True).fetch()
    assert start.generator
    start.generator.tokenizer_size = start.generator.spec.vocab_size
    return Engine(settings, start)


def main() -> None:
    settings = read_settings(__doc__)
    modes = {"Without drafts": "off", "With the head": "mtp", "Stricter": "mtp"}
    runs = [Run(name, open_engine(settings, mode), strict=name == "Stricter") for name, mode in modes.items()]
    with torch.inference_mode():
        for run in runs:  # the first request touches the pool's memory, and records the calls
            while run.tokens < REPLY:
                run.step()
            run.seconds = 0.0
            run.steps = 0
            run.right = 0
            run.checked = 0
        while any(run.tokens < (1 + REQUESTS) * REPLY for run in runs):
            min(runs, key=lambda run: run.tokens).step()
    print(f"Acceptance is simulated, and so is the text. {REQUESTS} replies of {REPLY} tokens each:")
    for run in runs:
        tokens = REQUESTS * REPLY
        accepted = f", {run.right / run.checked:.0%} of checked drafts accepted" if run.checked else ""
        print(
            f"{run.name:15} {tokens / run.seconds:6.1f} tokens/s, {runs[0].seconds / run.seconds:.2f} times; "
            f"{tokens / run.steps:.2f} tokens and {1000 * run.seconds / run.steps:.1f} ms a step{accepted}"
        )


if __name__ == "__main__":
    main()
