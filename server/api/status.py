"""The served models, the cache, and health."""

from typing import Annotated, Literal

from fastapi import APIRouter, Request, Response
from msgspec import UNSET, Meta, Struct, UnsetType, structs

from config.version import __version__
from engine.messages import Stats
from server.api.openapi_document import Operation
from server.errors import ApiError
from server.http.reply import JsonResponse
from server.http.scope import encoders_of, service_of
from server.jobs.durable_app import durable_of

router = APIRouter()


class Model(Struct, tag_field="object", tag="model"):
    id: str
    created: int
    max_model_len: int
    owned_by: str = "octavo"
    parent: Annotated[str, Meta(description="An adapter's base.")] | UnsetType = UNSET
    status: Annotated[str, Meta(description="With `--models`: loaded, loading, unloaded or failed.")] | UnsetType = (
        UNSET
    )


class ModelList(Struct, tag_field="object", tag="list"):
    data: list[Model]


class CacheStats(Stats, kw_only=True):
    directive: Literal["auto", "bytes", "none"]
    budget_bytes: int | None
    reserve_bytes: int
    block_bytes: int
    block_tokens: int
    state_bytes: Annotated[int, Meta(description="What each sequence holds for recurrent layers, at any length.")]
    blocks: Annotated[int | None, Meta(description="Null when the pool is unbounded.")]
    slab_blocks: int


class CacheReset(Struct):
    dropped_blocks: int


class Version(Struct):
    version: str


class Health(Struct):
    status: Literal["ok"] = "ok"


@router.get("/v1/models")
@Operation(ModelList)
async def list_models(request: Request) -> Response:
    """The served model under each of its names, then any adapters, embedding model and reranker."""
    return JsonResponse(ModelList(_model_cards(request)))


@router.get("/v1/models/{name:path}")
@Operation(Model, (404,))
async def get_model(request: Request, name: str) -> Response:
    """One of the listed models."""
    if not name:  # the list, with a slash at its end
        return await list_models(request)
    cards = _model_cards(request)
    if not (named := [card for card in cards if card.id == name]):
        service_of(request).check_model(name)
    return JsonResponse((named or cards)[0])


@router.get("/v1/cache/stats")
@Operation(CacheStats, (503,))
async def cache_stats(request: Request) -> Response:
    """The memory plan, and the pool's state after the latest step."""
    link = service_of(request).link
    return JsonResponse(CacheStats(**link.ready.cache, **structs.asdict(link.stats)))


@router.post("/v1/cache/reset")
@Operation(CacheReset, (503, 507))
async def reset_cache(request: Request) -> Response:
    """Forgets the cached prefixes, on disk too. Running requests keep their blocks."""
    dropped = await service_of(request).link.reset_cache()
    if durable := durable_of(request):
        await durable.delete_blocks()
    return JsonResponse(CacheReset(dropped))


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
    link = service_of(request).link
    link.check_open()
    if not link.healthy:
        raise ApiError(503, "The model's worker process is being replaced. Requests wait for the new one.")
    return JsonResponse(Health())


@router.head("/health/live", include_in_schema=False)
@router.get("/health/live")
@Operation(Health)
async def liveness() -> Response:
    """200 as long as the HTTP server runs."""
    return JsonResponse(Health())


def _model_cards(request: Request) -> list[Model]:
    service = service_of(request)
    cards = [Model(name, service.started, service.max_model_len) for name in service.model_names]
    cards += [
        Model(name, service.started, service.max_model_len, parent=service.base_name) for name in service.adapter_names
    ]
    others = [each for each in encoders_of(request) if each.model_name != service.model_name]
    return cards + [Model(each.model_name, service.started, each.max_tokens) for each in others]
