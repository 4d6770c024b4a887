"""Decoding speed on real text with speculation, against the same engine without it.

python -m benchmarks.speculation [MODEL] [--speculative DRAFT_MODEL] [any flag of octavo serve]

The two engines step in turns, whichever is behind, so that the machine's noise falls on both alike. Reading the
prompts counts too.
"""

import time
from dataclasses import dataclass, field

import torch

from benchmarks.engine_driver import open_engine, read_settings
from engine.core import Engine
from engine.messages import Submit
from engine.sampling import Sampling
from engine.token_lists import TokenSet
from server.startup.hub import fetch_model
from server.startup.tokenizer_files import load_tokenizer

CODE = '''def restock(items, threshold):
    """Return an order for each item that is running low."""
    orders = []
    for item in items:
        if item["count"] < threshold and not item["discontinued"]:
            amount = item["capacity"] - item["count"]
            orders.append({"name": item["name"], "amount": amount, "supplier": item["supplier"]})
    orders.sort(key=lambda order: (order["supplier"], order["name"]))
    print(f"{len(orders)} of {len(items)} items need restocking")
    return orders
'''
NOTICE = (
    "The reading room opens at nine and closes at half past five, except on Thursdays, when it stays open until "
    "eight. Readers may order up to six volumes at a time, and should allow forty minutes for each order to arrive "
    "from the stacks. Pens, food and drink are not allowed at the desks. Maps and manuscripts must be booked two "
    "days ahead, and may be photographed without a flash once a member of staff has checked their condition."
)
TOPICS = ["tides", "bread", "chess", "volcanoes", "jazz", "bees", "maps", "sleep"]
ASKS = [
    "Tell me something surprising about {}.",
    "Write a short story about {}.",
    "Explain {} to a child.",
    "Why do people care about {}?",
]
CHAT = [ask.format(topic) for topic in TOPICS for ask in ASKS]

# Name: the messages, sent at once, and the most tokens in each reply.
TASKS = {
    "edit code": ([f"Rename the function to reorder and print the whole code again.\n\n```python\n{CODE}```"], 160),
    "quote a document": ([f"Repeat this notice word for word.\n\n{NOTICE}"], 160),
    "chat": (CHAT[1:2], 160),
    "chat, 32 clients": (CHAT, 64),
}


@dataclass
class Run:
    """One engine's time and replies on one task."""

    engine: Engine
    seconds: float = 0.0
    made: int = 0
    replies: dict[int, list[int]] = field(default_factory=dict)

    def step(self) -> None:
        started = time.perf_counter()
        outputs = self.engine.step().outputs
        self.seconds += time.perf_counter() - started
        for output in outputs:
            self.made += len(output.tokens)
            self.replies.setdefault(output.request, []).extend(output.tokens)


def main() -> None:
    settings = read_settings(__doc__)
    tokenizer = load_tokenizer(fetch_model(settings.model, weights=True)).pretrained
    engines = open_engine(settings, speculative="off"), open_engine(settings)
    for name, (messages, most) in TASKS.items():
        runs = [Run(engine) for engine in engines]
        plain, fast = runs
        before = fast.engine.stats()
        for request, message in enumerate(messages):
            chat = tokenizer.apply_chat_template([{"role": "user", "content": message}], add_generation_prompt=True)
            sampling = Sampling(max_tokens=most, temperature=0.0, stop_token_ids=TokenSet.of([tokenizer.eos_token_id]))
            for engine in engines:
                engine.scheduler.submit(Submit(request, chat["input_ids"], sampling))
        while busy := [run for run in runs if run.engine.busy]:
            min(busy, key=lambda run: run.made).step()
        after = fast.engine.stats()
        print(
            f"{name:17} off {plain.made / plain.seconds:.1f}, on {fast.made / fast.seconds:.1f} tokens/s: "
            f"{plain.seconds / fast.seconds:.2f} times; accepted "
            f"{after.accepted_draft_tokens - before.accepted_draft_tokens} of "
            f"{after.draft_tokens - before.draft_tokens}"
            f" drafts in {fast.made} tokens; {'same' if plain.replies == fast.replies else 'DIFFERENT'} replies",
            flush=True,
        )


if __name__ == "__main__":
    with torch.inference_mode():
        main()
