"""Divides one device's memory among models. A share is the `memory-limit` by which a model's worker plans."""

from collections.abc import Mapping
from typing import NamedTuple


class Need(NamedTuple):
    least: int  # with a cache that is worth having
    most: int  # beyond which its cache could hold only prefixes


def divide(available: int, needs: Mapping[str, Need]) -> dict[str, int]:
    """If all fit at once, they split the rest evenly. If not, each takes a part of what it leaves when alone."""
    spare = available - sum(need.least for need in needs.values())
    if spare < 0:
        return {name: share_in_turns(available, need, len(needs)) for name, need in needs.items()}
    shares = {}
    for place, name in enumerate(sorted(needs, key=lambda name: needs[name].most - needs[name].least)):
        least, most = needs[name]
        shares[name] = min(most, least + spare // (len(needs) - place))
        spare -= shares[name] - least
    return {name: shares[name] for name in needs}


def share_in_turns(available: int, need: Need, models: int) -> int:
    """One that is too large gets all there is, as it would on a server of its own."""
    return min(available, need.most, need.least + max(0, available - need.least) // models)
