"""The measurements of side-by-side runs: their file, and what they add up to."""

import statistics
from dataclasses import astuple, dataclass
from pathlib import Path

import msgspec

from benchmarks.machine import BITS, Machine, Shape, limit
from server.commands.bench.workloads import STANDARD

OURS, OPENVINO, LLAMA = SERVERS = ("Octavo", "OpenVINO", "llama.cpp")


@dataclass(frozen=True)
class Measurement:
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
    tokens_per_s: float
    is_bound: bool

    @classmethod
    def median(cls, rounds: list[Measurement]) -> "Speed":
        speeds = [each.tokens_per_s for each in rounds]
        middle = statistics.median_low(speeds)  # a bound below this cannot move the median
        return cls(statistics.median(speeds), any(each.gave_up and each.tokens_per_s >= middle for each in rounds))

    def __str__(self) -> str:
        return f"{'below ' * self.is_bound}{self.tokens_per_s:,.{int(self.tokens_per_s < 100)}f}"


@dataclass(frozen=True)
class Cell:
    precision: str
    workload: str
    speeds: dict[str, Speed]
    limit: float  # with the machine at its best in this cell's rounds
    rounds: int

    @property
    def ratio(self) -> str:
        peers = [self.speeds[name] for name in rivals(self.precision) if name in self.speeds]
        if not peers or OURS not in self.speeds:
            return "-"
        best = max(peers, key=lambda speed: speed.tokens_per_s)
        return f"{'above ' * best.is_bound}{self.speeds[OURS].tokens_per_s / best.tokens_per_s:.2f}"

    @property
    def share(self) -> str:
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
    return Machine(*map(max, zip(*(astuple(each.machine) for each in measurements), strict=True)))


def cells(measurements: list[Measurement], model: str) -> list[Cell]:
    found = []
    for precision in BITS:
        for name, workload in STANDARD.items():
            if own := [m for m in measurements if (m.model, m.precision, m.workload) == (model, precision, name)]:
                rounds = {server: its for server in SERVERS if (its := [m for m in own if m.server == server])}
                speeds = {server: Speed.median(its) for server, its in rounds.items()}
                most = limit(best_machine(own), own[0].shape, precision, workload)
                found.append(Cell(precision, name, speeds, most, min(map(len, rounds.values()))))
    return found


def markdown(measurements: list[Measurement]) -> str:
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
