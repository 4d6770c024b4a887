"""Accepts a background response without waiting for its model."""

from starlette.requests import Request
from starlette.responses import Response

from server.api.responses.background import check_background, start_in_background
from server.api.responses.echo import response_before_loading
from server.api.responses.routes import read_exchange
from server.errors import ApiError
from server.fleet.member import Member


async def accept_in_background(request: Request, member: Member) -> Response:
    """Queues the request. What only the model can refuse, such as too long a prompt, fails the response later."""
    exchange = await read_exchange(request, raw := bytearray())
    body = exchange.body
    check_background(request, body)
    if member.surveyed and "generation" not in member.surveyed.roles:
        raise ApiError(400, f"{member.name} is an embedding or reranking model, and generates no text.", "model")
    body.to_request(exchange.history)  # raises the refusals that hold for any model
    model = body.model if body.model and body.model in member.settings.adapters else member.name
    response = response_before_loading(model, body, exchange.is_open)
    return await start_in_background(request, exchange, bytes(raw), response)
