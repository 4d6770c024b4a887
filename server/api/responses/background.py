"""Starts a response in the background, and streams one."""

import msgspec
from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from pydantic import Field

from server.api.fields import Fields
from server.api.responses import reply
from server.api.responses.body import ResponsesBody
from server.api.responses.stored import as_listed
from server.api.responses.writer import Exchange
from server.errors import ApiError, unsupported
from server.http.reply import JsonResponse, encode_json
from server.http.scope import service_of, tenant_of
from server.http.sse import STREAM_HEADERS
from server.jobs.background_responses import Job, stored_events
from server.jobs.durable_app import durable_of, needs_durable

_HEADERS = {name.decode(): value.decode() for name, value in STREAM_HEADERS}


class Retrieval(Fields):
    stream: bool = False
    starting_after: int = Field(-1, ge=-1)


def check_background(request: Request, body: ResponsesBody) -> None:
    """Refuses a background request whose response would not be stored."""
    needs_durable(request, "Background responses", "background")
    if not (body.store and service_of(request).settings.response_store_bytes):
        cause = "this server stores none (response-store-bytes is 0)" if body.store else "'store' is false"
        raise ApiError(400, f"A background response must be stored, but {cause}.", "background")


async def start_in_background(request: Request, exchange: Exchange, raw: bytes, response: reply.Response) -> Response:
    """Queues a request with its whole history, so that it depends on no other stored response."""
    background = needs_durable(request, "Background responses", "background").background
    queued = msgspec.to_builtins(response) | {"status": "queued"}
    history = encode_json(as_listed(exchange.history.items, response.id))
    job = await background.create(tenant_of(request), raw, queued, history, exchange.is_open, exchange.body.stream)
    return _following(request, job, -1) if exchange.body.stream else JsonResponse(queued)


def running_job(request: Request, response_id: str) -> Job | None:
    durable = durable_of(request)
    return durable.background.running(tenant_of(request), response_id) if durable else None


async def stream_again(request: Request, response_id: str, after: int) -> Response:
    if job := running_job(request, response_id):
        if job.accepted.streams:
            return _following(request, job, after)
    elif (durable := durable_of(request)) and (
        events := await durable.responses.of(tenant_of(request)).events(response_id)
    ):
        return Response(stored_events(events, after), headers=_HEADERS)
    raise unsupported("stream", "Streaming a stored response, unless it was made with 'background' and 'stream',")


def _following(request: Request, job: Job, after: int) -> Response:
    return StreamingResponse(job.follow(after, service_of(request).settings.sse_keep_alive), headers=_HEADERS)
