"""What a route finds through its request: the service, the tenant, and whether the reply is still wanted."""

from collections.abc import Coroutine
from typing import Any, NamedTuple, TypeVar

from starlette.requests import Request

from engine.messages import Caller
from server.background import client_leaves, unless
from server.inference.generation import Generation
from server.inference.request import GenerationRequest
from server.inference.served_encoder import ServedEncoder
from server.inference.service import Service

Result = TypeVar("Result")

TENANT = "octavo.tenant"  # where the key check leaves it in the scope
CONTINUED = "octavo.continued"  # the previous_response_id, where a WebSocket has put that response's items in its place
OWN_CALL = "octavo.own_call"  # only on a request that the server makes to itself


class OwnCall(NamedTuple):
    tenant: str  # for whom it is made
    batch: bool = False


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


def encoders_of(request: Request) -> list[ServedEncoder]:
    return [each for each in (request.app.state.embedder, request.app.state.reranker) if each]


def tenant_of(request: Request) -> str:
    """The public name of the caller's API key, or "" where the server has none."""
    return str(request.scope.get(TENANT, ""))


def caller_of(request: Request, priority: int = 0) -> Caller:
    return Caller(tenant_of(request), priority, background=OWN_CALL in request.scope and request.scope[OWN_CALL].batch)


async def while_wanted(request: Request, work: Coroutine[Any, Any, Result]) -> Result:
    """Gives the work up if the client leaves, or the server's time to stop runs out. The body must have been read."""
    return await unless(work, client_leaves(request.receive), service_of(request).link.closes())


async def prepare(request: Request, asked: GenerationRequest) -> Generation:
    caller = caller_of(request)
    return await while_wanted(request, service_of(request).prepare(asked, caller.tenant, caller.background))
