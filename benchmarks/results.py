"""The measurements of side-by-side runs: their file, and what they add up to."""

import statistics
from dataclasses import astuple, dataclass
from pathlib import Path

import msgspec

from benchmarks.machine import BITS, Machine, Shape, limit
from server.commands.bench.workloads import STANDARD

OURS = "Octavo"
OPENVINO = "OpenVINO"
LLAMA = "llama.cpp"
SERVERS = (OURS, OPENVINO, LLAMA)


@dataclass(frozen=True)
class Measurement:
    """One server's speed in one round of one workload: a line of the file."""

    time: str
    model: str
    precision: str
    workload: str
    server: str
    tokens_per_s: float
    gave_up: bool  # the speed is then only an upper bound
    machine: Machine  # as probed just before
    shape: Shape


@dataclass(frozen=True)
class Speed:
    """A speed, or with `is_bound` only an upper bound on it, where the server was given up."""

    tokens_per_s: float
    is_bound: bool

    @classmethod
    def median(cls, rounds: list[Measurement]) -> "Speed":
        speeds = [each.tokens_per_s for each in rounds]
        middle = statistics.median_low(speeds)  # a bound below this cannot move the median
        return cls(statistics.median(speeds), any(each.gave_up and each.tokens_per_s >= middle for each in rounds))

    def __str__(self) -> str:
        figure = f"{self.tokens_per_s:,.1f}" if self.tokens_per_s < 100 else f"{self.tokens_per_s:,.0f}"
        return f"below {figure}" if self.is_bound else figure


@dataclass(frozen=True)
class Cell:
    """The servers' median speeds on one workload at one precision: a row of the table."""

    precision: str
    workload: str
    speeds: dict[str, Speed]
    limit: float  # with the machine at its best in this cell's rounds
    rounds: int

    @property
    def ratio(self) -> str:
        """Octavo's speed over the best peer's, as text."""
        peers = [self.speeds[name] for name in rivals(self.precision) if name in self.speeds]
        if not peers or OURS not in self.speeds:
            return "-"
        best = max(peers, key=lambda speed: speed.tokens_per_s)
        figure = f"{self.speeds[OURS].tokens_per_s / best.tokens_per_s:.2f}"
        return f"above {figure}" if best.is_bound else figure

    @property
    def share(self) -> str:
        """Octavo's share of the machine's limit, as text."""
        return f"{self.speeds[OURS].tokens_per_s / self.limit:.0%}" if OURS in self.speeds else "-"


def rivals(precision: str) -> tuple[str, ...]:
    """The peers that count towards the ratio."""
    return (LLAMA,) if precision == "int4" else (OPENVINO, LLAMA)


def append(path: Path, measurement: Measurement) -> None:
    with path.open("ab") as file:
        file.write(msgspec.json.encode(measurement) + b"\n")


def read(path: Path) -> list[Measurement]:
    try:
        return msgspec.json.Decoder(Measurement).decode_lines(path.read_bytes())
    except (OSError, msgspec.DecodeError) as error:
        raise SystemExit(f"Cannot read measurements from {path}: {error}") from None


def best_machine(measurements: list[Measurement]) -> Machine:
    """The highest figure of each kind that the probe gave beside these measurements."""
    return Machine(*map(max, zip(*(astuple(each.machine) for each in measurements), strict=True)))


def cells(measurements: list[Measurement], model: str) -> list[Cell]:
    """Sums up a model's measurements, with a cell for each precision and workload that it has."""
    found = []
    for precision in BITS:
        for name, workload in STANDARD.items():
            own = [m for m in measurements if (m.model, m.precision, m.workload) == (model, precision, name)]
            if not own:
                continue
            by_server = {server: [each for each in own if each.server == server] for server in SERVERS}
            rounds = {server: its for server, its in by_server.items() if its}
            cell = Cell(
                precision=precision,
                workload=name,
                speeds={server: Speed.median(its) for server, its in rounds.items()},
                limit=limit(best_machine(own), own[0].shape, precision, workload),
                rounds=min(map(len, rounds.values())),
            )
            found.append(cell)
    return found


def markdown(measurements: list[Measurement]) -> str:
    """Lays the measurements out as a table for each model."""
    headings = ["Precision", "Workload", *SERVERS, "Ratio", "Machine's limit", "Share of limit", "Rounds"]
    tables = []
    for model in dict.fromkeys(each.model for each in measurements):
        rows = [headings, ["---"] * 2 + ["---:"] * (len(headings) - 2)]
        for cell in cells(measurements, model):
            speeds = [str(cell.speeds.get(server, "-")) for server in SERVERS]
            verdict = [cell.ratio, f"{cell.limit:,.0f}", cell.share, str(cell.rounds)]
            rows.append([cell.precision, cell.workload, *speeds, *verdict])
        machine = best_machine([each for each in measurements if each.model == model])
        caption = f"{model}, in tokens per second. The machine at its best: {machine}.\n\n"
        tables.append(caption + "\n".join(f"| {' | '.join(row)} |" for row in rows))
    return "\n\n".join(tables)
