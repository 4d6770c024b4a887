"""The served models, the cache, and health."""

from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from config.version import __version__
from server.errors import ApiError
from server.http.reply import JsonResponse
from server.http.scope import service_of

router = APIRouter()


@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    """The served model, then the embedding model if there is one."""
    return JsonResponse({"object": "list", "data": _model_cards(request)})


@router.get("/v1/models/{name:path}")
async def get_model(request: Request, name: str) -> Response:
    """One of the listed models."""
    if not name:  # the list, with a slash at its end
        return await list_models(request)
    cards = _model_cards(request)
    if not (named := [card for card in cards if card["id"] == name]):
        service_of(request).check_model(name)
    return JsonResponse((named or cards)[0])


@router.get("/v1/cache/stats")
async def cache_stats(request: Request) -> Response:
    """The memory plan, and the pool's state after the latest step."""
    link = service_of(request).link
    return JsonResponse(link.ready.cache | msgspec.structs.asdict(link.stats))


@router.post("/v1/cache/reset")
async def reset_cache(request: Request) -> Response:
    """Forgets the cached prefixes. Running requests keep their blocks."""
    return JsonResponse({"dropped_blocks": await service_of(request).link.reset_cache()})


@router.get("/version")
async def get_version() -> Response:
    """Octavo's version."""
    return JsonResponse({"version": __version__})


@router.head("/health", include_in_schema=False)
@router.get("/health")
async def health(request: Request) -> Response:
    """200 when requests can be served, and otherwise 503."""
    link = service_of(request).link
    link.check_open()
    if not link.healthy:
        raise ApiError(503, "The model's worker process is being replaced. Requests wait for the new one.")
    return JsonResponse({"status": "ok"})


@router.head("/health/live", include_in_schema=False)
@router.get("/health/live")
async def liveness() -> Response:
    """200 as long as the HTTP server runs."""
    return JsonResponse({"status": "ok"})


def _model_cards(request: Request) -> list[dict[str, Any]]:
    service = service_of(request)
    models = [(service.model_name, service.max_model_len)]
    if embedder := request.app.state.embedder:
        models.append((embedder.model_name, embedder.max_tokens))
    return [
        {"id": name, "object": "model", "created": service.started, "owned_by": "octavo", "max_model_len": context}
        for name, context in models
    ]
