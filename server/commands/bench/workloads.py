"""What a benchmark asks of a server. Prompts are random token ids, so every server does the same work."""

import random
from dataclasses import dataclass
from typing import Any

Body = dict[str, Any]

_ORDINARY_IDS = range(1000, 30000)  # no common vocabulary has control tokens here


@dataclass(frozen=True)
class Workload:
    """A set of requests, and the pace at which they are sent."""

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
        """The tokens by which the workload's speed is measured."""
        if self.counts_prompts:
            return sum(self.shared_prefix + prompt for prompt, _ in self.lengths())
        return sum(output for _, output in self.lengths())

    @property
    def context(self) -> int:
        """The context length that its longest request needs."""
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


WARM_UP = Workload(clients=4, requests=4, prompt_tokens=(32, 32), output_tokens=(8, 8))
STANDARD = {
    "solo": Workload(clients=1, requests=3, prompt_tokens=(32, 32), output_tokens=(128, 128)),
    "batch": Workload(clients=32, requests=64, prompt_tokens=(16, 192), output_tokens=(32, 160)),
    "sampled": Workload(clients=32, requests=64, prompt_tokens=(16, 192), output_tokens=(32, 160), temperature=0.8),
    "prefill": Workload(clients=1, requests=3, prompt_tokens=(2048, 2048), output_tokens=(1, 1), counts_prompts=True),
    "agents": Workload(clients=16, requests=32, prompt_tokens=(16, 48), output_tokens=(64, 64), shared_prefix=2048),
    "long": Workload(clients=1, requests=1, prompt_tokens=(7168, 7168), output_tokens=(1, 1), counts_prompts=True),
    "deep": Workload(clients=1, requests=2, prompt_tokens=(16, 16), output_tokens=(96, 96), shared_prefix=7168),
}
USUAL = list(STANDARD)[:5]  # the others need a context that not every server has
