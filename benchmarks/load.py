"""How a running server bears a long prompt, and ten times the usual load.

python -m benchmarks.load [pauses] [clients] [reply] [--url URL]

pauses   the gaps in one running stream, and in eight, while a long prompt is read
clients  the throughput of 320 clients against that of 32
reply    the throughput of a 1,280-token reply against that of a 128-token one

Random prompts make a model repeat itself, so turn speculation off for the last two.
"""

import argparse
import asyncio
import statistics
import time
from dataclasses import replace
from itertools import pairwise

import uvloop

from server.commands.bench.driver import Driver
from server.commands.bench.workloads import STANDARD, WARM_UP, Workload
from server.commands.client import ClientError, Endpoint

CHECKS = ["pauses", "clients", "reply"]
USUAL_TOKENS = 48


def _seed() -> str:
    return str(time.time_ns())


async def pauses(driver: Driver, streams: int, prompt_tokens: int, stream_tokens: int) -> str:
    """Describes the gaps in some streams while a long prompt is read.

    The usual gap is that of the same streams just before the prompt comes.
    """
    talk = Workload(
        clients=streams,
        requests=streams,
        prompt_tokens=(32, 32),
        output_tokens=(stream_tokens, stream_tokens),
        temperature=1.0,
    )
    lead = await driver.measure(replace(talk, output_tokens=(USUAL_TOKENS, USUAL_TOKENS)), _seed())
    # With logprobs, a token that has no text still makes a chunk, and so is not taken for a pause.
    running = asyncio.gather(*(driver.complete(body | {"logprobs": 0}) for body in talk.bodies(_seed())))
    await asyncio.sleep(lead.seconds)
    long = await driver.complete(
        Workload(clients=1, requests=1, prompt_tokens=(prompt_tokens, prompt_tokens), output_tokens=(1, 1)).bodies(
            _seed()
        )[0]
    )
    replies = await running
    read = long.arrivals[0].time
    spans = [(a.time, b.time) for reply in replies for a, b in pairwise(reply.arrivals)]
    before = [end - start for start, end in spans if end <= long.sent]
    during = [end - start for start, end in spans if end > long.sent and start < read]
    if not before or not during:
        raise ClientError("The streams were not running when the long prompt came. Raise --stream-tokens.")
    usual = statistics.median(before)
    covered = min(reply.arrivals[-1].time for reply in replies) - long.sent
    caveat = f"; a stream ended after {covered:.1f} s, so raise --stream-tokens" if covered < long.first_token else ""
    return (
        f"{streams} streaming: usual gap {1000 * usual:.1f} ms; while {prompt_tokens:,} tokens were read in "
        f"{long.first_token:.1f} s, median {1000 * statistics.median(during):.0f} ms and longest "
        f"{1000 * max(during):.0f} ms, {max(during) / usual:.1f} times the usual{caveat}"
    )


async def growth(driver: Driver, unit: str, sizes: dict[int, Workload]) -> str:
    """Describes the speed of a workload at its usual size and at a larger one."""
    speeds = {size: (await driver.measure(workload, _seed())).tokens_per_s for size, workload in sizes.items()}
    usual, large = speeds.values()
    figures = "; ".join(f"{size:,} {unit}: {speed:.1f} tokens/s" for size, speed in speeds.items())
    return f"{figures}; ratio {large / usual:.2f}"


async def run(args: argparse.Namespace) -> None:
    endpoint = Endpoint(args.url)
    driver = Driver(endpoint, await endpoint.first_model())
    checks = args.checks or CHECKS
    await driver.measure(WARM_UP, _seed())
    if "pauses" in checks:
        for streams in (1, 8):
            print(await pauses(driver, streams, args.prompt_tokens, args.stream_tokens), flush=True)
    if "clients" in checks:
        crowds = {n: replace(STANDARD["batch"], clients=n, requests=n) for n in (args.clients, 10 * args.clients)}
        print(await growth(driver, "clients", crowds), flush=True)
    if "reply" in checks:
        replies = {
            n: Workload(clients=1, requests=1, prompt_tokens=(32, 32), output_tokens=(n, n))
            for n in (args.reply_tokens, 10 * args.reply_tokens)
        }
        print(await growth(driver, "tokens in a reply", replies), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help="Default: all three.")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--prompt-tokens", type=int, default=4096, help="Of the long prompt.")
    parser.add_argument("--stream-tokens", type=int, default=384, help="Enough to outlast the long prompt.")
    parser.add_argument("--clients", type=int, default=32, help="The usual number. Each sends one request.")
    parser.add_argument("--reply-tokens", type=int, default=128, help="The usual length.")
    args = parser.parse_args()
    if set(args.checks) - set(CHECKS):
        parser.error(f"the checks are {', '.join(CHECKS)}")
    try:
        uvloop.run(run(args))
    except ClientError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
