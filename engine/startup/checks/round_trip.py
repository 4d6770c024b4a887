"""The case of experts that stay on the CPU: rows that go there and back must get what the CPU gives them itself."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from engine.kernels.interface import DistantExperts, RoutedExperts, Routing
from engine.startup.checks.findings import Limits, randoms
from engine.startup.checks.row_cases import ROWS, Pick, RowCase, allowed_by_size


@dataclass(frozen=True, kw_only=True)
class RoundTripSample:
    """A layer's experts on the CPU, as the GPU calls them and as they are."""

    distant: DistantExperts
    on_cpu: RoutedExperts
    routing: Routing
    width: int  # of a row
    shares: bool  # it gets a shared expert's result
    adds: bool

    def cases(self, limits: Limits, device: torch.device) -> Iterator[RowCase]:
        random = randoms()
        x = random(ROWS, self.width)
        logits = random(ROWS, self.routing.experts)
        routed = self.on_cpu(x, logits)
        shared, residual = random(2, ROWS, self.width) * routed.abs().nanmedian()
        expected = routed
        if self.shares:
            gates = random(ROWS, 1)
            logits = torch.cat([logits, gates], dim=1)
            expected = expected + shared * gates.sigmoid()
        if self.adds:
            expected = expected + residual

        def run(pick: Pick) -> torch.Tensor:
            started = self.distant.start(pick(x), pick(logits))
            target = pick(residual) if self.adds else None
            result = started(pick(shared) if self.shares else None, target)
            return result if target is None else target

        yield RowCase(
            name="the transfers to and from the experts on the CPU",
            run=run,
            expected=expected,
            allowed=allowed_by_size(routed, 4 * limits.rounding()),
            row_floats=self.routing.chosen * self.width,
        )
