"""The counts of `make gpu-budget`, their limits, and how they are shown."""

from typing import NamedTuple

CAPABILITIES = (86, 89, 90, 120)
INSTRUCTIONS_PER_WEIGHT = {"AWQ": 6, "GPTQ": 6, "Q4_K": 8, "MXFP4": 8, "Q6_K": 10}
LAUNCHES_PER_LAYER = {"dense": 10, "experts": 14, "hybrid": 10, "hybrid-experts": 14}
LOST_PERCENT = 1  # of the weights' bytes
GATED_DELTA_INSTRUCTIONS = 400
ATTENTION_SHARED_KIB = {"decode": 32, "prompt": 49}  # so that three and two programs fit in a consumer card's 100


class Count(NamedTuple):
    """One figure on one architecture."""

    topic: str  # its key in the JSON
    case: str
    capability: int | None  # None where the architecture does not matter
    value: float
    limit: float | None = None  # None where it is only shown
    details: tuple[str, ...] = ()  # which are told if it is over its limit


def faults(counts):
    """Returns a text for each count that is over its limit."""
    found = []
    for count in counts:
        if count.limit is not None and count.value > count.limit:
            where = f" on sm_{count.capability}" if count.capability else ""
            line = f"{_title(count.topic)}, {count.case}{where}: {count.value:g} is over the limit of {count.limit:g}"
            found.append("\n    ".join([line, *count.details]))
    return found


def worst(counts):
    """Returns each case's largest value over the architectures, by topic."""
    topics = {}
    for count in counts:
        cases = topics.setdefault(count.topic, {})
        cases[count.case] = max(cases.get(count.case, 0), count.value)
    return topics


def table(counts):
    """Returns the counts as lines of text, with a column for each architecture."""
    columns = [*(f"sm_{capability}" for capability in CAPABILITIES), "worst", "at most"]
    lines = [_line("", columns)]
    for topic, cases in worst(counts).items():
        lines.append(_title(topic))
        for case, largest in cases.items():
            own = {count.capability: count for count in counts if (count.topic, count.case) == (topic, case)}
            values = [own[capability].value if capability in own else None for capability in CAPABILITIES]
            limit = next((count.limit for count in own.values() if count.limit is not None), None)
            cells = ["" if value is None else f"{round(value, 2):g}" for value in (*values, largest, limit)]
            lines.append(_line(f"  {case}", cells))
    return lines


def _title(topic):
    return topic.replace("_", " ").capitalize()


def _line(label, cells):
    return (label.ljust(36) + "".join(cell.rjust(9) for cell in cells)).rstrip()
