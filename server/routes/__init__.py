"""The HTTP routes, one router for each family."""

from starlette.requests import Request

from server.service import Service


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service
