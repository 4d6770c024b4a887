"""Metrics, each key's usage, and the live view that the web page draws."""

from dataclasses import asdict, dataclass
from itertools import groupby
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Request, Response

from config.logs import startup_warnings
from server.api.openapi_document import Operation
from server.api.remedies import explain
from server.http.metrics_reply import metrics_reply
from server.http.reply import JsonResponse
from server.http.scope import service_of, tenant_of
from server.inference.metrics import Account, added_up
from server.inference.service import Service
from server.jobs.durable_app import durable_of

router = APIRouter()


@dataclass(kw_only=True)
class KeyUsage(Account):
    key: Annotated[str | None, msgspec.Meta(description="The key's public name. Null on a server without keys.")]


@router.get("/metrics", include_in_schema=False)
async def metrics(request: Request) -> Response:
    service = service_of(request)
    return metrics_reply(request, service.metrics.registry, service.settings)


@router.get("/v1/usage")
@Operation(KeyUsage)
async def usage(request: Request) -> Response:
    """What the caller's API key has used: since the server started or, with `--data-dir`, ever."""
    tenant, durable = tenant_of(request), durable_of(request)
    account = added_up(durable.usage.of(tenant).values()) if durable else service_of(request).metrics.accounts[tenant]
    return JsonResponse(KeyUsage(key=tenant or None, **asdict(account)))


@router.get("/v1/overview", include_in_schema=False)  # the web page's own, and free to change with it
async def overview(request: Request) -> Response:
    return JsonResponse(describe_service(service_of(request)))


@router.get("/v1/overview/blocks", include_in_schema=False)
async def block_map(request: Request) -> Response:
    """This waits for the worker's next step."""
    return JsonResponse(block_runs(await service_of(request).link.block_map()))


def describe_service(service: Service) -> dict[str, Any]:
    link = service.link
    return {
        "model": service.model_name,
        "max_model_len": service.max_model_len,
        "chat": service.template is not None,
        "generates": service.generates,
        "images": service.reads_images,
        "choices": [service.model_name, *service.adapter_names],
        "healthy": link.healthy,
        "restarts": link.restarts,
        "memory": link.ready.memory,
        "cache": link.ready.cache,
        "stats": msgspec.structs.asdict(link.stats),
        "totals": asdict(service.metrics.total()),
        "warnings": [explain(event) for event in [*startup_warnings(), *link.ready.warnings]],
    }


def block_runs(states: bytes) -> dict[str, Any]:
    """Runs of [state, count] over the committed blocks."""
    return {"runs": [(state, sum(1 for _ in run)) for state, run in groupby(states)]}
