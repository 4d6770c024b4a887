"""The one endpoint. A request that needs a model goes to that model's application, and any other to the lobby."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from fastapi.routing import APIRoute
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from config.errors import StartupError
from config.settings import Settings
from server.api.app import MODEL_ROUTERS, build_app
from server.api.fields import Fields
from server.background import client_leaves, unless
from server.errors import ApiError
from server.fleet import routes
from server.fleet.background import accept_in_background
from server.fleet.fleet import Fleet
from server.fleet.lease import Lease
from server.fleet.lobby import Lobby
from server.fleet.member import Member
from server.fleet.survey import Survey
from server.http.body import read_body
from server.http.error_reply import error_reply
from server.http.guards import guard
from server.http.request_log import log_fields
from server.http.scope import OWN_CALL
from server.http.served_app import HostedApp
from server.inference.metrics import Account
from server.inference.response_store import ResponseStores
from server.worker.link import SHUTTING_DOWN

_ROUTES = [route for router in MODEL_ROUTERS for route in router.routes if isinstance(route, APIRoute)]
_POSTED = {route.path: route for route in _ROUTES if "POST" in (route.methods or ()) and "{" not in route.path}
_ROLES = {
    "create_embeddings": "embedding",
    "rerank": "reranker",
    "score": "reranker",
}  # of routes that generate nothing


class _Named(Fields):
    model: str | None = None
    background: Any = None  # which the route's own body validates


class FleetApp(HostedApp):
    def __init__(
        self, settings: Settings, tables: dict[str, Settings], responses: ResponseStores | None = None
    ) -> None:
        survey, responses = Survey(settings, tables), responses or ResponseStores(settings.response_store_bytes)
        if not survey.models:
            raise StartupError(
                " ".join(["No model can be served.", *(f"[{n}]: {why}" for n, why in survey.failures.items())])
            )
        members = [Member(own, survey.models.get(name), responses) for name, own in tables.items()]
        for member in members:
            if member.name in survey.failures:
                member.fail(survey.failures[member.name])
        self._fleet = Fleet(members, survey.available, survey.again)
        self._lobby, self._lobby_app = Lobby(settings, self._fleet, responses), build_app(False, routes.router)
        self._lobby_app.state.service = self._lobby
        super().__init__(guard(self._answer, settings, self._lobby.count_reply), settings)

    @property
    def failure(self) -> None:
        """One model's failure is never the server's."""

    def accounts(self) -> dict[str, Mapping[str, Account]]:
        return self._lobby.accounts()

    async def start(self) -> None:
        pass

    async def drain(self, hurry: Callable[[], bool] = lambda: False) -> None:
        self._lobby.draining = True
        try:
            await self._let_work_finish(hurry)
        finally:
            await self._fleet.close()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = _POSTED.get(scope["path"]) if scope["method"] == "POST" else None
        if route is None and (scope["method"], scope["path"]) != ("GET", "/tokenizer_info"):
            await self._lobby_app(scope, receive, send)
            return
        received = deque[Message]()

        async def keep() -> Message:
            received.append(await receive())
            return received[-1]

        async def replay() -> Message:
            return received.popleft() if received else await receive()

        scope["app"], scope["route"] = self._lobby_app, route
        try:
            member, starts_job = await self._read_target(Request(scope, keep), route)
            lease = Lease(in_background=starts_job or OWN_CALL in scope)
            if starts_job and member.surveyed and not member.admits(lease):
                queued = await accept_in_background(Request(scope, replay), member)
                await queued(scope, replay, send)
                return
        except ApiError as error:
            await error_reply(scope, error)(scope, receive, send)
            return
        try:
            app = await self._enter(member, lease, scope, receive)
            await app(scope, replay, lease.watching(send))
        finally:
            self._fleet.leave(member, lease)

    async def _read_target(self, request: Request, route: APIRoute | None) -> tuple[Member, bool]:
        """The model that the request is for, and whether it only starts a background response."""
        if self._lobby.draining:
            raise ApiError(503, SHUTTING_DOWN)
        named = await read_body(request, _Named) if route else _Named(model=request.query_params.get("model"))
        route_name = route.name if route else ""
        member = self._lobby.find(named.model, _ROLES.get(route_name, "generation"))
        log_fields(request.scope)["model_name"] = member.name
        return member, route_name == "create_response" and named.background is True and OWN_CALL not in request.scope

    async def _enter(self, member: Member, lease: Lease, scope: Scope, receive: Receive) -> ASGIApp:
        """Waits for the model, and gives its application, or the reply that says why it cannot be had."""
        try:
            if member.admits(lease):
                await self._fleet.enter(member, lease)  # which does not wait
            else:
                await unless(self._fleet.enter(member, lease), client_leaves(receive))
        except ApiError as error:
            return error_reply(scope, error)
        # Its worker may have been given up, or the server have stopped, since the request was let in.
        return member.app or error_reply(scope, ApiError(503, member.failure or SHUTTING_DOWN))
