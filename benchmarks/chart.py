"""Draws a side-by-side run as an SVG, with each bar as a share of the machine's limit.

python -m benchmarks.chart RESULTS.jsonl CHART.svg [--model MODEL]
"""

import argparse
from html import escape
from pathlib import Path

from benchmarks import results
from benchmarks.results import SERVERS, Cell

# Middle tones on no background: they read on a light page and on a dark one, whatever the system's own theme is.
INK = "#767d87"
COLOURS = dict(zip(SERVERS, ["#2f81f7", "#d08a1d", "#8c959f"], strict=True))
WIDTH = 720  # in pixels, as are the following
LEFT = 124  # where the bars start
SPAN = 500  # of the longest bar
TOP = 76  # of the first bar
BAR = 14  # from one bar to the next
GAP = 12  # between two groups of bars


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(words)}</text>'


def _bar(x: float, y: float, width: float, server: str, hollow: bool = False) -> str:
    paint = f'fill="none" stroke="{COLOURS[server]}"' if hollow else f'fill="{COLOURS[server]}"'
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.1f}" height="{BAR - 3}" rx="2" {paint}/>'


def draw(model: str, cells: list[Cell]) -> str:
    """Returns the SVG, with a group of bars for each cell."""
    title = f"{model.rpartition('/')[2]}, in tokens per second"
    parts = [_text(8, 20, title, 'font-size="15" font-weight="600"')]
    for place, server in enumerate(SERVERS):
        parts += [_bar(LEFT + 100 * place, 36, 11, server), _text(LEFT + 100 * place + 16, 46, server)]
    scale = SPAN / max(1, *(speed.tokens_per_s / cell.limit for cell in cells for speed in cell.speeds.values()))
    y = TOP
    for cell in cells:
        label = f"{cell.precision} {cell.workload}"
        parts.append(_text(LEFT - 10, y + BAR * len(cell.speeds) / 2 + 3, label, 'text-anchor="end" font-weight="600"'))
        for server, speed in cell.speeds.items():
            width = scale * speed.tokens_per_s / cell.limit
            parts.append(_bar(LEFT, y, width, server, hollow=speed.is_bound))
            parts.append(_text(LEFT + width + 5, y + 10, str(speed), 'font-size="11"'))
            y += BAR
        y += GAP
    for share, label in [(0.0, "0"), (0.5, "50%"), (1.0, "the machine's limit")]:
        x = LEFT + share * scale
        parts.insert(0, f'<path d="M{x:.0f} {TOP - 6}V{y - GAP + 3}" stroke="{INK}" opacity=".4"/>')
        parts.append(_text(x, TOP - 11, label, 'text-anchor="middle" font-size="11"'))
    size = f'width="{WIDTH}" height="{y}" viewBox="0 0 {WIDTH} {y}"'
    style = f'font-family="system-ui, sans-serif" font-size="12" fill="{INK}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size} {style}><title>{escape(title)}</title>'
    return "\n".join([head, *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("chart", type=Path)
    parser.add_argument("--model", help="Default: the file's first.")
    args = parser.parse_args()
    measurements = results.read(args.file)
    model = args.model or next((each.model for each in measurements), "any model")
    if not (cells := results.cells(measurements, model)):
        parser.error(f"{args.file} has no measurement of {model}")
    args.chart.write_text(draw(model, cells), encoding="utf-8")


if __name__ == "__main__":
    main()
