"""The HTTP application: its front end, its routers, its middleware, and the reply to an error."""

from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from config.settings import Settings
from server.api import page, status, tokens
from server.api.chat import routes as chat
from server.api.completions import routes as completions
from server.api.embeddings import routes as embeddings
from server.api.front_end import FrontEnd
from server.api.messages import routes as messages
from server.api.openapi_document import describe
from server.api.rerank import routes as rerank
from server.api.responses import routes as responses
from server.api.responses import socket as responses_socket
from server.api.stored_work import batches, files
from server.api.stored_work.requests import StoredRequests
from server.errors import ApiError, internal_error
from server.http.body_memory import FULL_BODIES
from server.http.connection_limit import refuse_crowded
from server.http.hosts import HostCheck
from server.http.keys import KeyCheck
from server.http.origins import OriginCheck
from server.http.reply import JsonResponse, error_reply
from server.http.request_log import CallerMiddleware, RequestLog
from server.inference.models import Models
from server.inference.response_store import ResponseStores
from server.jobs.stored_work import StoredWork
from server.store.records import Records

ROUTERS = [
    chat.router,
    completions.router,
    responses.router,
    responses_socket.router,
    messages.router,
    embeddings.router,
    rerank.router,
    tokens.router,
    files.router,
    batches.router,
    status.router,
    page.router,
]


class App(FastAPI):
    """The one application, whether its models are one, several, or replicas on Ray."""

    def __init__(self, settings: Settings, models: Models, records: Records | None = None) -> None:
        """`records` are the data folder's, where the server has one."""
        super().__init__(
            title="Octavo",
            docs_url=None,  # both pages load scripts from elsewhere
            redoc_url=None,
            default_response_class=JsonResponse,
            generate_unique_id_function=lambda route: route.name,
            exception_handlers={ApiError: _on_error, HTTPException: _on_error, Exception: _on_error},
            telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        )
        self.front_end = build_front_end(settings, models, records)
        for router in ROUTERS:
            self.include_router(router)

    def build_middleware_stack(self) -> ASGIApp:
        """Puts the guards before the routes. The last sees a request first, and none reads any of its body."""
        settings = self.front_end.settings
        app = refuse_crowded(super().build_middleware_stack())
        app = KeyCheck(app, settings) if settings.api_key else HostCheck(app, settings)
        app = OriginCheck(app, settings)
        return CallerMiddleware(app, self.front_end.request_log)

    def openapi(self) -> dict[str, Any]:
        if self.openapi_schema is None:
            self.openapi_schema = describe(super().openapi(), self.front_end.settings)
        return self.openapi_schema


def build_front_end(settings: Settings, models: Models, records: Records | None) -> FrontEnd:
    """Puts a front end together. With `records`, it runs batches and background responses, even without HTTP."""
    request_log = RequestLog()
    stored_work = None
    if records:
        requests = StoredRequests(settings, models, request_log)
        stored_work = StoredWork(settings, records, models, requests.respond_to_line, requests.respond_in_background)
    socket_histories = ResponseStores(FULL_BODIES * settings.max_body_bytes)
    return FrontEnd(settings, models, request_log, stored_work, socket_histories)


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
        return error_reply(request.scope, ApiError(error.status_code, message), error.headers)
    if not isinstance(error, ApiError):
        error = internal_error()  # CallerMiddleware logs the traceback
    return error_reply(request.scope, error)
