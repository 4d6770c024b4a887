"""What `octavo bench` shows: progress on standard error, and the table."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from server.commands.bench.timing import Figures, Spread

_HEADINGS = ["workload", "tokens/s", "first token ms", "p99", "between tokens ms", "p99", "requests", "seconds"]


@contextlib.contextmanager
def progress(name: str, requests: int) -> Iterator[Callable[[], None]]:
    """Gives the function to call after each reply. A log gets one line in place of the bar."""
    console = Console(stderr=True)
    if not console.is_interactive:
        print(f"{name}: {requests} requests", file=sys.stderr, flush=True)
        yield lambda: None
        return
    columns = (name, BarColumn(), MofNCompleteColumn(), "requests", TimeElapsedColumn())
    with Progress(*columns, console=console, refresh_per_second=1) as bar:  # drawing takes time from the server
        task = bar.add_task(name, total=requests)
        yield lambda: bar.advance(task)


def table(results: dict[str, Figures]) -> str:
    rows = [_HEADINGS]
    for name, figures in results.items():
        times = [*_cells(figures.first_token_ms), *_cells(figures.between_tokens_ms)]
        rows.append([name, f"{figures.tokens_per_s:.1f}", *times, str(figures.requests), f"{figures.seconds:.1f}"])
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows)


def _cells(spread: Spread | None) -> list[str]:
    return [f"{spread.median:.1f}", f"{spread.p99:.1f}"] if spread else ["-", "-"]
