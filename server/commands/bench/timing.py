"""When a streamed reply's tokens came, and the figures of many replies."""

import heapq
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import msgspec

from server.commands.client import ClientError, Piece, error_message

_HEADINGS = ["workload", "tokens/s", "first token ms", "p99", "between tokens ms", "p99", "requests", "seconds"]


class _Choice(msgspec.Struct):
    text: str | None = None
    finish_reason: str | None = None


class _Usage(msgspec.Struct):
    completion_tokens: int


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


@dataclass
class Arrival:
    """The tokens of a reply that came at one moment."""

    time: float
    tokens: int = 0
    characters: int = 0


@dataclass(frozen=True)
class TimedReply:
    """When a request was sent, and when its tokens came."""

    sent: float
    arrivals: list[Arrival]

    @property
    def first_token(self) -> float:
        """The seconds until the first token."""
        return self.arrivals[0].time - self.sent

    def gaps(self) -> Iterator[float]:
        """Yields the seconds that each token after the first arrival took.

        Tokens that came together share their wait.
        """
        for before, arrival in pairwise(self.arrivals):
            yield from [(arrival.time - before.time) / arrival.tokens] * arrival.tokens


@dataclass(frozen=True)
class Spread:
    """The median and the 99th percentile of some times."""

    median: float
    p99: float

    @classmethod
    def in_ms(cls, seconds: list[float]) -> "Spread | None":
        if not seconds:
            return None
        p99 = sorted(seconds)[math.ceil(len(seconds) * 99 / 100) - 1]
        return cls(round(1000 * statistics.median(seconds), 2), round(1000 * p99, 2))


@dataclass(frozen=True)
class Figures:
    """What was measured for one workload."""

    requests: int
    tokens: int
    seconds: float
    tokens_per_s: float
    first_token_ms: Spread | None
    between_tokens_ms: Spread | None

    @classmethod
    def of(cls, replies: list[TimedReply], tokens: int, seconds: float) -> "Figures":
        first = Spread.in_ms([reply.first_token for reply in replies])
        between = Spread.in_ms([gap for reply in replies for gap in reply.gaps()])
        return cls(
            requests=len(replies),
            tokens=tokens,
            seconds=round(seconds, 3),
            tokens_per_s=round(tokens / seconds, 1),
            first_token_ms=first,
            between_tokens_ms=between,
        )


def table(results: dict[str, Figures]) -> str:
    """Lays the figures out as text, with a row for each workload."""
    rows = [_HEADINGS]
    for name, figures in results.items():
        times = [*_cells(figures.first_token_ms), *_cells(figures.between_tokens_ms)]
        rows.append([name, f"{figures.tokens_per_s:.1f}", *times, str(figures.requests), f"{figures.seconds:.1f}"])
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = []
    for name, *cells in rows:
        padded = [cell.rjust(width) for cell, width in zip(cells, widths, strict=True)]
        lines.append("  ".join([name.ljust(name_width), *padded]))
    return "\n".join(lines)


def _cells(spread: Spread | None) -> list[str]:
    return [f"{spread.median:.1f}", f"{spread.p99:.1f}"] if spread else ["-", "-"]


def read_reply(sent: float, pieces: list[Piece], tokens: int) -> TimedReply:
    """Works out when each token of a streamed reply came.

    It refuses a reply of any other length than `tokens`, since its server did other work than was asked.
    """
    choices: list[tuple[float, _Choice]] = []
    made = None
    for time, chunk in _chunks(pieces):
        choices += [(time, choice) for choice in chunk.choices or []]
        if chunk.usage:
            made = chunk.usage.completion_tokens
    if made is None or not choices:
        raise ClientError("A reply is not a completion stream with `usage`, so its tokens cannot be counted.")
    if made != tokens:
        raise ClientError(f"A reply has {made} tokens where {tokens} were asked for. The server must obey ignore_eos.")
    carriers = [(time, choice) for time, choice in choices if choice.text or not choice.finish_reason]
    if len(carriers) != tokens:  # not one chunk for each token, so an empty one may be a mere sign of life
        carriers = [(time, choice) for time, choice in choices if choice.text][-tokens:] or choices[-1:]
    arrivals: dict[float, Arrival] = {}
    for time, choice in carriers:
        arrival = arrivals.setdefault(time, Arrival(time))
        arrival.tokens += 1
        arrival.characters += len(choice.text or "")
    reply = TimedReply(sent, list(arrivals.values()))
    _share_out(tokens - len(carriers), reply.arrivals)
    return reply


def _chunks(pieces: list[Piece]) -> Iterator[tuple[float, _Chunk]]:
    """Parses a stream's events, and yields each with the time at which it was complete."""
    rest = b""
    for time, data in pieces:
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            event = line.removeprefix(b"data:").strip()
            if not line.startswith(b"data:") or event == b"[DONE]":
                continue
            try:
                chunk = _decode_chunk(event)
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                raise ClientError(f"A streamed chunk is not a completion ({error}): {event[:100]!r}") from None
            if chunk.error:
                raise ClientError(f"A stream ended with an error: {error_message(event)}")
            yield time, chunk


def _share_out(tokens: int, arrivals: list[Arrival]) -> None:
    """Adds spare tokens to the arrivals.

    Chunks do not say how many tokens they hold, so each goes where the text per token is longest.
    """
    queue = [(-arrival.characters / arrival.tokens, place) for place, arrival in enumerate(arrivals)]
    heapq.heapify(queue)
    for _ in range(tokens):
        _, place = queue[0]
        arrival = arrivals[place]
        arrival.tokens += 1
        heapq.heapreplace(queue, (-arrival.characters / arrival.tokens, place))
