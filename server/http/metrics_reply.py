"""Answers a scrape with the series that its caller may see."""

import copy
from collections.abc import Iterator

from prometheus_client.core import Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import Response

from config.settings import Settings
from server.http.keys import is_operator
from server.http.scope import tenant_of


def metrics_reply(request: Request, metrics: Collector, settings: Settings) -> Response:
    """The first key sees every key's series, any other key its own, and a caller without a key only the totals."""
    tenant = tenant_of(request)
    if not is_operator(tenant, settings):
        metrics = _WithoutOtherKeys(metrics, tenant)
    encode, content_type = choose_encoder(request.headers.get("accept", ""))
    return Response(encode(metrics), headers={"content-type": content_type})


class _WithoutOtherKeys(Collector):
    def __init__(self, metrics: Collector, tenant: str) -> None:
        self._metrics = metrics
        self._tenant = tenant

    def collect(self) -> Iterator[Metric]:
        for family in self._metrics.collect():
            shown = copy.copy(family)
            shown.samples = [each for each in family.samples if each.labels.get("key") in (None, self._tenant)]
            yield shown
