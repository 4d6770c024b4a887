"""The HTTP routes."""

from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException

from server.body import read_body
from server.errors import ApiError
from server.protocols.chat import ChatBody, ChatWriter
from server.protocols.completions import CompletionBody, TextWriter
from server.protocols.openai import CompletionWriter, error_body
from server.reply import JsonResponse, Reply
from server.service import Service

_SCHEMAS = "#/components/schemas/{model}"
_BODIES: list[type[BaseModel]] = [ChatBody, CompletionBody]


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """The routes read their own bodies, so FastAPI does not know those models."""
        if self.openapi_schema is None:
            _, found = models_json_schema([(body, "validation") for body in _BODIES], ref_template=_SCHEMAS)
            super().openapi().setdefault("components", {}).setdefault("schemas", {}).update(found["$defs"])
        return super().openapi()


def build_app() -> FastAPI:
    """The caller sets `app.state.service` before it serves."""
    app = _App(
        title="Octavo",
        docs_url=None,  # both pages load scripts from elsewhere
        redoc_url=None,
        default_response_class=JsonResponse,
        exception_handlers={ApiError: _on_error, HTTPException: _on_error, Exception: _on_error},
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.post("/v1/chat/completions", openapi_extra=_takes(ChatBody))(create_chat_completion)
    app.post("/v1/completions", openapi_extra=_takes(CompletionBody))(create_completion)
    app.get("/v1/models")(list_models)
    app.get("/v1/models/{name:path}")(get_model)
    app.get("/v1/cache/stats")(cache_stats)
    for path, route in [("/health", health), ("/health/live", liveness)]:
        app.get(path)(route)
        app.head(path, include_in_schema=False)(route)
    return app


async def create_chat_completion(request: Request) -> Response:
    return await _complete(request, await read_body(request, ChatBody, _service(request).settings), ChatWriter)


async def create_completion(request: Request) -> Response:
    return await _complete(request, await read_body(request, CompletionBody, _service(request).settings), TextWriter)


async def list_models(request: Request) -> Response:
    return JsonResponse({"object": "list", "data": [_model_card(_service(request))]})


async def get_model(request: Request, name: str) -> Response:
    _service(request).check_model(name)
    return JsonResponse(_model_card(_service(request)))


async def cache_stats(request: Request) -> Response:
    """The memory plan, and the pool's state after the latest step."""
    link = _service(request).link
    link.check_open()
    return JsonResponse(link.ready.cache | msgspec.structs.asdict(link.stats))


async def health(request: Request) -> Response:
    """200 when requests can be served, and otherwise 503."""
    _service(request).link.check_open()
    return JsonResponse({"status": "ok"})


async def liveness(request: Request) -> Response:
    """200 as long as the HTTP server runs."""
    return JsonResponse({"status": "ok"})


async def _complete(request: Request, body: ChatBody | CompletionBody, writer: type[CompletionWriter]) -> Response:
    service = _service(request)
    generation = await service.prepare(body.to_request())
    wording = writer(generation, service.model_name, body.stream_options)
    return Reply(generation, wording, body.stream, service.settings.sse_keep_alive)


def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


def _model_card(service: Service) -> dict[str, Any]:
    return {
        "id": service.model_name,
        "object": "model",
        "created": service.started,
        "owned_by": "octavo",
        "max_model_len": service.max_model_len,
    }


def _takes(body: type[BaseModel]) -> dict[str, Any]:
    schema = {"$ref": _SCHEMAS.format(model=body.__name__)}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


async def _on_error(request: Request, error: Exception) -> Response:
    headers: dict[str, str] = {}
    if isinstance(error, HTTPException):
        headers |= error.headers or {}
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.scope['path'][:200]}")
    elif not isinstance(error, ApiError):
        error = ApiError(500, "The server met an internal error.")  # uvicorn logs the traceback
    if error.status == 429:
        headers["retry-after"] = "1"
    return JsonResponse(error_body(error), error.status, headers)
