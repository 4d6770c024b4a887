"""The HTTP application: its routers, its middleware, and the reply to an error."""

from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from server.api import monitoring, page, status, tokens
from server.api.chat import routes as chat
from server.api.completions import routes as completions
from server.api.embeddings import routes as embeddings
from server.api.messages import routes as messages
from server.api.openapi_document import describe
from server.api.rerank import routes as rerank
from server.api.responses import routes as responses
from server.api.stored_work import batches, files
from server.errors import ApiError
from server.http.error_reply import error_reply
from server.http.guards import guard
from server.http.reply import JsonResponse

MODEL_ROUTERS = [each.router for each in (chat, completions, responses, messages, embeddings, rerank, tokens)]
ROUTERS = [*MODEL_ROUTERS, *(each.router for each in (files, batches, status, monitoring, page))]


class _App(FastAPI):
    def build_middleware_stack(self) -> ASGIApp:
        service, routes = self.state.service, super().build_middleware_stack()  # this runs at the first request
        return guard(routes, service.settings, service.metrics.count_reply) if self.state.guarded else routes

    def openapi(self) -> dict[str, Any]:
        if self.openapi_schema is None:
            self.openapi_schema = describe(super().openapi(), self.state.service.settings)
        return self.openapi_schema


def build_app(guarded: bool = True, first: APIRouter | None = None) -> FastAPI:
    """The caller sets `app.state.service` before it serves, and any `embedder` and `reranker` there."""
    app = _App(
        title="Octavo",
        docs_url=None,  # both pages load scripts from elsewhere
        redoc_url=None,
        default_response_class=JsonResponse,
        generate_unique_id_function=lambda route: route.name,
        exception_handlers={ApiError: _on_error, HTTPException: _on_error, Exception: _on_error},
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.embedder, app.state.reranker, app.state.guarded = None, None, guarded
    for router in filter(None, [first, *ROUTERS]):
        app.include_router(router)
    return app


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
        return error_reply(request.scope, ApiError(error.status_code, message), error.headers)
    if not isinstance(error, ApiError):
        error = ApiError(500, "The server met an internal error.")  # RequestLog logs the traceback
    return error_reply(request.scope, error)
