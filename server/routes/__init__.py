"""The HTTP routes, one router for each family."""

from starlette.requests import Request

from server.service import Service

TENANT = "octavo.tenant"  # where the key check leaves it in the scope


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


def tenant_of(request: Request) -> str:
    """The public name of the caller's API key, or "" where the server has none."""
    return str(request.scope.get(TENANT, ""))
