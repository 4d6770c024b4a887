"""The routes that speak of all models at once. They come before one model's own, and load none."""

import asyncio
import contextlib
from dataclasses import asdict
from typing import Any

from fastapi import APIRouter, Request, Response
from msgspec import UNSET, structs

from config.logs import startup_warnings
from config.models_file import request_names
from engine.messages import Stats
from engine.startup.plan_log import plan_warnings
from engine.startup.planning import MemoryPlan
from server.api.monitoring import KeyUsage, block_runs, describe_service
from server.api.remedies import explain
from server.api.status import CacheReset, Health, Model, ModelList
from server.errors import ApiError
from server.fleet.lobby import Lobby
from server.fleet.member import Member
from server.http.metrics_reply import metrics_reply
from server.http.reply import JsonResponse
from server.http.scope import tenant_of
from server.inference.metrics import Account, added_up
from server.jobs.durable_app import durable_of
from server.worker.link import SHUTTING_DOWN

router = APIRouter(include_in_schema=False)

_STATUSES = {"waiting": "loading", "unloading": "unloaded"}
_NO_STATS = structs.asdict(Stats(0, 0, 0, 0, 0, 0, 0, 0, {}))


@router.get("/v1/models")
async def list_all_models(request: Request) -> Response:
    return JsonResponse(ModelList(_cards(_lobby(request))))


@router.get("/v1/models/{name:path}")
async def get_any_model(request: Request, name: str) -> Response:
    if not name:
        return await list_all_models(request)
    _lobby(request).find(name)
    return JsonResponse(next(card for card in _cards(_lobby(request)) if card.id == name))


@router.get("/v1/cache/stats")
async def all_cache_stats(request: Request) -> Response:
    lobby = _lobby(request)
    if name := request.query_params.get("model"):
        return JsonResponse(_stats(lobby.find(name)))
    models = {each.name: _stats(each) for each in lobby.members}
    counts = [name for name, value in _NO_STATS.items() if isinstance(value, int)]
    return JsonResponse({name: sum(each[name] for each in models.values()) for name in counts} | {"models": models})


@router.post("/v1/cache/reset")
async def reset_all_caches(request: Request) -> Response:
    async def reset(member: Member) -> int:
        with contextlib.suppress(ApiError):  # it has been unloaded meanwhile, with its cache
            return await member.service.link.reset_cache() if member.service else 0
        return 0

    lobby, name = _lobby(request), request.query_params.get("model")
    dropped = sum(await asyncio.gather(*map(reset, [lobby.find(name)] if name else lobby.members)))
    if durable := durable_of(request):
        await durable.delete_blocks(lobby.find(name).name if name else None)
    return JsonResponse(CacheReset(dropped))


@router.api_route("/health", methods=["GET", "HEAD"])
async def health_of_all(request: Request) -> Response:
    lobby = _lobby(request)
    if lobby.draining:
        raise ApiError(503, SHUTTING_DOWN)
    return JsonResponse(Health())


@router.get("/metrics")
async def all_metrics(request: Request) -> Response:
    lobby = _lobby(request)
    return metrics_reply(request, lobby, lobby.settings)


@router.get("/v1/usage")
async def all_usage(request: Request) -> Response:
    tenant = tenant_of(request)
    accounts = {model: each.get(tenant, Account()) for model, each in _lobby(request).accounts().items()}
    if durable := durable_of(request):
        accounts |= durable.usage.of(tenant)
    return JsonResponse(
        asdict(KeyUsage(key=tenant or None, **asdict(added_up(accounts.values())))) | {"models": accounts}
    )


@router.get("/v1/overview")
async def overview_of_one(request: Request) -> Response:
    """The page's view of the named model, or of the one that a request without a name gets."""
    lobby = _lobby(request)
    member = lobby.find(request.query_params.get("model"))
    overview = describe_service(member.service) if member.service else _describe_unloaded(member)
    statuses = {
        name: _status(each)
        for each in lobby.members
        if _may_generate(each)
        for name in (each.name, *each.settings.adapters)
    }
    overview |= {"choices": list(statuses), "statuses": statuses, "state": _state(member)}
    if member.state == "failed":
        overview["failure"] = member.failure
    if lobby.draining:
        overview["healthy"] = False
    return JsonResponse(overview)


@router.get("/v1/overview/blocks")
async def blocks_of_one(request: Request) -> Response:
    service = _lobby(request).find(request.query_params.get("model")).service
    return JsonResponse(block_runs(await service.link.block_map() if service else b""))


def _lobby(request: Request) -> Lobby:
    lobby: Lobby = request.app.state.service
    return lobby


def _status(member: Member) -> str:
    return _STATUSES.get(_state(member), _state(member))


def _state(member: Member) -> str:
    """Its state as a client would see it. One for which only background work waits is not about to load."""
    return "unloaded" if member.state == "waiting" and not member.is_awaited else member.state


def _may_generate(member: Member) -> bool:
    """Whether to offer it for a chat. One whose files cannot be read is offered, so that its failure shows."""
    return member.surveyed is None or "generation" in member.surveyed.roles


def _describe_unloaded(member: Member) -> dict[str, Any]:
    """What `describe_service` gives for a loaded model. Its plan stands in, if its files could be read to make one."""
    plan = member.surveyed.plan if member.surveyed else None
    warnings = startup_warnings()
    if isinstance(plan, MemoryPlan):
        warnings += [notice.as_event() for notice in plan_warnings(plan)]
    return {
        "model": member.name,
        "max_model_len": plan.max_model_len if plan else 0,
        "chat": True,
        "generates": _may_generate(member),
        "images": plan is not None and "vision weights" in plan.memory_fields()["parts"],
        "healthy": plan is not None and member.state != "failed",
        "restarts": 0,
        "memory": plan.memory_fields() if plan else None,
        "cache": plan.cache_fields() if plan else None,
        "stats": _NO_STATS | {"waiting": member.waiting},
        "totals": member.metrics.total() if member.metrics else Account(),
        "warnings": list(map(explain, warnings)),
    }


def _cards(lobby: Lobby) -> list[Model]:
    """Clients take the first for a chat. A context is the plan's until the worker has said what it really holds."""
    cards = []
    for member in sorted(lobby.members, key=lambda each: not (each.surveyed and "generation" in each.surveyed.roles)):
        contexts, settings = member.surveyed.contexts if member.surveyed else {}, member.settings
        if member.service:
            contexts = contexts | dict.fromkeys(
                [*settings.model_names, *settings.adapters], member.service.max_model_len
            )
        for name in request_names(settings):
            parent = member.name if name in settings.adapters else UNSET
            cards.append(Model(name, lobby.started, contexts.get(name, 0), parent=parent, status=_status(member)))
    return cards


def _stats(member: Member) -> dict[str, Any]:
    cache, stats = member.surveyed.plan.cache_fields() if member.surveyed else {}, _NO_STATS
    if member.service:
        cache, stats = member.service.link.ready.cache, structs.asdict(member.service.link.stats)
    own = {"status": _status(member), "share_bytes": member.surveyed and member.surveyed.share}
    return cache | stats | own | {"waiting": stats["waiting"] + member.waiting}
