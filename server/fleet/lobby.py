"""Stands where one model's `Service` would, for the routes that need no model: what holds for all of them."""

import time
from collections.abc import Iterable, Iterator, Mapping

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from config.models_file import request_names
from config.settings import Settings
from server.errors import ApiError
from server.fleet.fleet import Fleet
from server.fleet.member import Member
from server.inference.metrics import Account, reply_counter
from server.inference.response_store import ResponseStores


class Lobby(Collector):
    def __init__(self, settings: Settings, fleet: Fleet, responses: ResponseStores) -> None:
        self.settings, self.members, self.responses = settings, fleet.members, responses
        self.started, self.draining = int(time.time()), False
        self._by_name = {name: member for member in self.members for name in request_names(member.settings)}
        self._own = CollectorRegistry(auto_describe=False)
        self._replies = reply_counter(self._own)
        ProcessCollector(registry=self._own)

    def find(self, name: str | None, role: str = "generation") -> Member:
        """Without a name, the first that has the role."""
        if not name:
            able = (each for each in self.members if each.surveyed and role in each.surveyed.roles)
            if member := next(able, None) or (
                role == "generation" and next(each for each in self.members if each.surveyed)
            ):
                return member
            raise ApiError(400, f"This server has no {role} model. Add one to the file that --models names.", "model")
        if name not in self._by_name:
            message = (
                f"The model {name[:200]!r} does not exist. This server serves {', '.join(map(repr, self._by_name))}."
            )
            raise ApiError(404, message, "model", "model_not_found")
        return self._by_name[name]

    def accounts(self) -> dict[str, Mapping[str, Account]]:
        """By model, and then by tenant."""
        return {each.name: each.metrics.accounts for each in self.members if each.metrics}

    def count_reply(self, route: str, status: int) -> None:
        self._replies.labels(route, status).inc()

    def collect(self) -> Iterable[Metric]:
        """Each model's series already have its name."""
        families = {family.name: family for family in (*self._own.collect(), *self._states())}
        own = set(families)
        for family in (family for each in self.members if each.metrics for family in each.metrics.registry.collect()):
            if family.name not in own and families.setdefault(family.name, family) is not family:
                families[family.name].samples += family.samples
        return families.values()

    def _states(self) -> Iterator[Metric]:
        loaded = GaugeMetricFamily("octavo:model_loaded", "1 while the model is in memory.", labels=["model_name"])
        waiting = GaugeMetricFamily(
            "octavo:model_requests_waiting", "Requests that wait for it to load.", labels=["model_name"]
        )
        loads = CounterMetricFamily("octavo:model_loads", "Times that it was loaded.", labels=["model_name"])
        failures = CounterMetricFamily("octavo:model_failures", "Times that it was given up.", labels=["model_name"])
        for each in self.members:
            loaded.add_metric([each.name], each.state == "loaded")
            waiting.add_metric([each.name], each.waiting)
            loads.add_metric([each.name], each.loads)
            failures.add_metric([each.name], each.failures)
        yield from (loaded, waiting, loads, failures)
