"""Makes one answer of all the replicas' answers."""

from collections.abc import Iterable, Mapping
from typing import Any

from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

_SIZES = ("block_bytes", "block_tokens", "state_bytes", "slab_blocks", "max_model_len")  # not amounts


def add_up(values: list[Any], name: str = "") -> Any:
    """Of JSON values with one shape. An amount is null, which means unbounded, if it is for any replica."""
    first = values[0]
    if None in values:
        return None
    if isinstance(first, dict):
        keys = dict.fromkeys(key for value in values for key in value)
        return {key: add_up([value[key] for value in values if key in value], key) for key in keys}
    if isinstance(first, list):
        items = [item for value in values for item in value]
        return [item for place, item in enumerate(items) if item not in items[:place]] if name == "warnings" else items
    if isinstance(first, bool):
        return any(values)
    if isinstance(first, int | float):
        return min(values) if name in _SIZES else sum(values)
    return first


class LabelledMetrics(Collector):
    """Every replica's series with a `replica` label, which keeps each counter rising when a replica goes."""

    def __init__(self, scrapes: Mapping[str, str], own: Iterable[Metric]) -> None:
        self._families = {family.name: family for family in own}
        taken = set(self._families)
        for replica, text in scrapes.items():
            for family in text_string_to_metric_families(text):
                if family.name not in taken:
                    merged = self._families.setdefault(
                        family.name, Metric(family.name, family.documentation, family.type)
                    )
                    for sample in family.samples:
                        merged.add_sample(sample.name, sample.labels | {"replica": replica}, sample.value)

    def collect(self) -> Iterable[Metric]:
        return self._families.values()
