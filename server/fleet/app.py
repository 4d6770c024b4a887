"""The one endpoint. A request that needs a model goes to that model's application, and any other to the lobby."""

from collections import deque
from collections.abc import Callable, Mapping

from fastapi.routing import APIRoute
from starlette.requests import Request
from starlette.types import Message, Receive, Scope, Send

from config.errors import StartupError
from config.settings import Settings
from server.api.app import MODEL_ROUTERS, build_app
from server.api.fields import Fields
from server.background import client_leaves, unless
from server.errors import ApiError
from server.fleet import routes
from server.fleet.fleet import Fleet
from server.fleet.lobby import Lobby
from server.fleet.member import Member
from server.fleet.survey import Survey
from server.http.body import read_body
from server.http.error_reply import error_reply
from server.http.guards import guard
from server.http.request_log import log_fields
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
            if self._lobby.draining:
                raise ApiError(503, SHUTTING_DOWN)
            request = Request(scope, keep)
            name = (await read_body(request, _Named)).model if route else request.query_params.get("model")
            member = self._lobby.find(name, _ROLES.get(route.name if route else "", "generation"))
            log_fields(scope)["model_name"] = member.name
            await self._enter(member, receive)
        except ApiError as error:
            await error_reply(scope, error)(scope, receive, send)
            return
        try:
            if app := member.app:
                await app(scope, replay, send)
            else:  # its worker was given up, or the server has stopped, since the request was let in
                await error_reply(scope, ApiError(503, member.failure or SHUTTING_DOWN))(scope, receive, send)
        finally:
            self._fleet.leave(member)

    async def _enter(self, member: Member, receive: Receive) -> None:
        if member.state == "loaded" and not member.yielding:
            await self._fleet.enter(member)  # which does not wait
        else:
            await unless(self._fleet.enter(member), client_leaves(receive))
