"""The routes that report on the server: its models, cache, health, metrics and usage, and the web page's live view.

With `--models`, those that take `?model=NAME` speak of that model. None of them loads one.
"""

import asyncio
import copy
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import groupby
from typing import Annotated, Literal

from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct
from prometheus_client.core import Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from config.version import __version__
from server.api.front_end import front_end_of, tenant_of
from server.api.openapi_document import Operation
from server.errors import ApiError
from server.http.keys import is_operator
from server.http.reply import JsonResponse
from server.inference.metrics import Account, added_up
from server.inference.models import Models
from server.inference.reports import CacheStats, Model

router = APIRouter()


class ModelList(Struct, tag_field="object", tag="list"):
    data: list[Model]


class CacheReset(Struct):
    dropped_blocks: int


class Version(Struct):
    version: str


class Health(Struct):
    status: Literal["ok"] = "ok"


@dataclass(kw_only=True)
class KeyUsage(Account):
    key: Annotated[str | None, Meta(description="The key's public name. Null on a server without keys.")]


@router.get("/v1/models")
@Operation(ModelList)
async def list_models(request: Request) -> Response:
    """The served model under each of its names, then any adapters, embedding model and reranker."""
    return JsonResponse(ModelList(await _models(request).cards()))


@router.get("/v1/models/{name:path}")
@Operation(Model, (404,))
async def get_model(request: Request, name: str) -> Response:
    """One of the listed models."""
    if not name:  # the list, with a slash at its end
        return await list_models(request)
    cards = {card.id: card for card in await _models(request).cards()}
    if name not in cards:
        message = f"The model {name[:200]!r} does not exist. This server serves {', '.join(map(repr, cards))}."
        raise ApiError(404, message, "model", "model_not_found")
    return JsonResponse(cards[name])


@router.get("/v1/cache/stats")
@Operation(CacheStats, (503,))
async def cache_stats(request: Request) -> Response:
    """The memory plan, and the pool's state after the latest step."""
    return JsonResponse(await _models(request).cache_stats(request.query_params.get("model")))


@router.post("/v1/cache/reset")
@Operation(CacheReset, (503, 507))
async def reset_cache(request: Request) -> Response:
    """Forgets the cached prefixes, on disk too. Running requests keep their blocks."""
    return JsonResponse(CacheReset(await _models(request).reset_cache(request.query_params.get("model"))))


@router.get("/version")
@Operation(Version)
async def get_version() -> Response:
    """Octavo's version."""
    return JsonResponse(Version(__version__))


@router.head("/health", include_in_schema=False)
@router.get("/health")
@Operation(Health, (503,))
async def health(request: Request) -> Response:
    """200 when requests can be served, and otherwise 503."""
    await _models(request).check_health()
    return JsonResponse(Health())


@router.head("/health/live", include_in_schema=False)
@router.get("/health/live")
@Operation(Health)
async def liveness() -> Response:
    """200 as long as the HTTP server runs."""
    return JsonResponse(Health())


@router.get("/metrics", include_in_schema=False)
async def metrics(request: Request) -> Response:
    """Answers a scrape. The first key sees every key's series, any other key its own, and no key only the totals."""
    front_end = front_end_of(request)
    families = [*await front_end.models.metrics(), *front_end.request_log.replies.collect()]
    tenant = tenant_of(request)
    if not is_operator(tenant, front_end.settings):
        families = [_without_other_keys(family, tenant) for family in families]
    encode, content_type = choose_encoder(request.headers.get("accept", ""))
    text = await asyncio.to_thread(encode, _Collected(families))  # that of many replicas takes long
    return Response(text, headers={"content-type": content_type})


@router.get("/v1/usage")
@Operation(KeyUsage)
async def usage(request: Request) -> Response:
    """What the caller's API key has used: since the server started or, with `--data-dir`, ever."""
    front_end = front_end_of(request)
    tenant = tenant_of(request)
    accounts = await front_end.models.accounts(tenant)
    if front_end.stored_work:
        accounts |= front_end.stored_work.usage.of(tenant)
    total = KeyUsage(key=tenant or None, **asdict(added_up(accounts.values())))
    if front_end.settings.models:
        return JsonResponse(asdict(total) | {"models": accounts})
    return JsonResponse(total)


@router.get("/v1/overview", include_in_schema=False)
async def overview(request: Request) -> Response:
    """What the web page shows of a model."""
    return JsonResponse(await _models(request).overview(request.query_params.get("model")))


@router.get("/v1/overview/blocks", include_in_schema=False)
async def block_map(request: Request) -> Response:
    """The web page's map of the committed blocks, as runs of [state, count]."""
    states = await _models(request).block_map(request.query_params.get("model"))
    return JsonResponse({"runs": [(state, len(bytes(run))) for state, run in groupby(states)]})


def _models(request: Request) -> Models:
    return front_end_of(request).models


def _without_other_keys(family: Metric, tenant: str) -> Metric:
    shown = copy.copy(family)
    shown.samples = [sample for sample in family.samples if sample.labels.get("key") in (None, tenant)]
    return shown


class _Collected(Collector):
    """Series that have been collected already, in the form that Prometheus's encoders take."""

    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterator[Metric]:
        return iter(self._families)
