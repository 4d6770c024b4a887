"""What a benchmark asks of a server. Prompts are random token ids, so every server does the same work."""

import random
from dataclasses import dataclass
from typing import Any

Body = dict[str, Any]

_ORDINARY_IDS = range(1000, 30000)  # no common vocabulary has control tokens here


@dataclass(frozen=True)
class Workload:
    clients: int
    requests: int
    prompt_tokens: tuple[int, int]  # the least and the most, after the shared prefix
    output_tokens: tuple[int, int]
    shared_prefix: int = 0
    temperature: float = 0.0
    counts_prompts: bool = False  # its speed is in prompt tokens, not output tokens
    rate: float | None = None  # requests per second, sent whether or not earlier ones have ended; overrides `clients`

    def lengths(self) -> list[tuple[int, int]]:
        """Each request's own prompt tokens and its output tokens. They are the same in every run."""
        draw = random.Random(0).randint
        return [(draw(*self.prompt_tokens), draw(*self.output_tokens)) for _ in range(self.requests)]

    def counted_tokens(self) -> int:
        return sum(self.shared_prefix + own if self.counts_prompts else output for own, output in self.lengths())

    @property
    def context(self) -> int:
        return self.shared_prefix + self.prompt_tokens[1] + self.output_tokens[1]

    def bodies(self, seed: str) -> list[Body]:
        """Requests for /v1/completions, less the model's name. The seed chooses the prompts' tokens."""
        rng = random.Random(seed)
        prefix = rng.choices(_ORDINARY_IDS, k=self.shared_prefix)
        fields: Body = {"temperature": self.temperature, "ignore_eos": True}
        fields |= {"stream": True, "stream_options": {"include_usage": True}}
        if self.temperature:  # servers' defaults for the filters differ
            fields |= {"top_p": 0.95, "top_k": 0, "min_p": 0}
        return [
            fields | {"prompt": prefix + rng.choices(_ORDINARY_IDS, k=own), "max_tokens": output}
            for own, output in self.lengths()
        ]

    def primers(self, bodies: list[Body]) -> list[Body]:
        """What to send before the clock starts: in service, a shared prefix has been seen before."""
        if not self.shared_prefix:
            return []
        return [bodies[0] | {"prompt": bodies[0]["prompt"][: self.shared_prefix + 1], "max_tokens": 1}]


WARM_UP = Workload(4, 4, (32, 32), (8, 8))
STANDARD = {
    "solo": Workload(1, 3, (32, 32), (128, 128)),
    "batch": Workload(32, 64, (16, 192), (32, 160)),
    "sampled": Workload(32, 64, (16, 192), (32, 160), temperature=0.8),
    "prefill": Workload(1, 3, (2048, 2048), (1, 1), counts_prompts=True),
    "agents": Workload(16, 32, (16, 48), (64, 64), shared_prefix=2048),
    "long": Workload(1, 1, (7168, 7168), (1, 1), counts_prompts=True),
    "deep": Workload(1, 2, (16, 16), (96, 96), shared_prefix=7168),
}
USUAL = list(STANDARD)[:5]  # the others need a context that not every server has
