"""How much more an expensive request slows a stream than a plain one of the same size does, on a running server.

python -m benchmarks.neighbours [CASE ...] [--url URL]

Serve a model of at least 49,000 tokens with --speculative off. The aim is a ratio of at most 2.
"""

import argparse
import asyncio
import random
import time
from itertools import pairwise
from typing import NamedTuple

import msgspec
import uvloop

from server.commands.bench.driver import Driver
from server.commands.bench.workloads import Body, Workload
from server.commands.client import ClientError, Endpoint

# Long, since a new one would queue behind a prompt.
_STREAM = Workload(clients=1, requests=1, prompt_tokens=(4, 4), output_tokens=(256, 256), temperature=1.0)
_LETTER_BY_LETTER = 'start: letter+ "ZZZZZZ"\nletter: /[a-z]/ | " "'


class Case(NamedTuple):
    """A plain request, and the fields that make it expensive."""

    prompt_tokens: int
    shared: Body  # the fields of both requests
    expensive: Body


CASES = {
    "bias": Case(8, {"n": 16, "max_tokens": 48}, {"logit_bias": dict.fromkeys(range(49_000), 0.5)}),
    "stops": Case(
        8,
        {"n": 16, "max_tokens": 48, "min_tokens": 48},
        {"stop_token_ids": list(range(9000, 49_000)), "structured_outputs": {"regex": "[a-z ]{900}"}},
    ),
    "penalties": Case(4000, {"n": 32, "max_tokens": 24}, {"repetition_penalty": 1.1, "frequency_penalty": 0.5}),
    "echo": Case(1000, {"n": 256, "max_tokens": 1}, {"echo": True, "logprobs": 20}),
    "masks": Case(8, {"n": 32, "max_tokens": 12}, {"structured_outputs": {"grammar": _LETTER_BY_LETTER}}),
}


async def beside(driver: Driver, body: Body) -> tuple[float, float]:
    """Sends a request beside a stream. Returns the stream's tokens a second meanwhile, and its longest gap."""
    encoded = msgspec.json.encode(body)
    arrivals: list[float] = []
    sent = time.perf_counter()

    async def other() -> float:
        await driver.endpoint.request("POST", "/v1/completions", encoded)
        return time.perf_counter()

    ending = asyncio.create_task(other())
    while not ending.done():
        # With logprobs, a token that has no text still makes a chunk.
        reply = await driver.complete(_STREAM.bodies(str(time.time_ns()))[0] | {"logprobs": 0})
        arrivals += [arrival.time for arrival in reply.arrivals]
    ended = ending.result()
    during = [each for each in arrivals if each <= ended]
    return len(during) / (ended - sent), max(b - a for a, b in pairwise([sent, *during, ended]))


async def run(url: str, names: list[str]) -> None:
    endpoint = Endpoint(url)
    driver = Driver(endpoint, await endpoint.first_model())
    for name in names:
        case = CASES[name]
        body = case.shared | {"prompt": random.choices(range(1000, 30_000), k=case.prompt_tokens), "ignore_eos": True}
        if "echo" not in case.expensive:  # caches the prompt, which an echo would read again, and compiles any grammar
            primer = body | case.expensive | {"n": 1, "min_tokens": 0, "max_tokens": 1}
            await endpoint.request("POST", "/v1/completions", msgspec.json.encode(primer))
        plain, plain_gap = await beside(driver, body)
        slowed, gap = await beside(driver, body | case.expensive)
        figures = f"{plain:.1f} and {slowed:.1f} tokens/s, longest gaps {plain_gap:.2f} and {gap:.2f} s"
        print(f"{name:10} {figures}: {plain / slowed:.2f} times as slow", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"Any of {', '.join(CASES)}. Default: all.")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    args = parser.parse_args()
    if set(args.cases) - set(CASES):
        parser.error(f"the cases are {', '.join(CASES)}")
    try:
        uvloop.run(run(args.url, args.cases or list(CASES)))
    except ClientError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
