"""Starts a response in the background, and streams one."""

import msgspec
from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from pydantic import Field

from server.api.fields import Fields
from server.api.responses.echo import new_response
from server.api.responses.writer import Exchange
from server.errors import ApiError, unsupported
from server.http.reply import STREAM_HEADERS, JsonResponse
from server.http.scope import prepare, service_of, tenant_of
from server.inference.response_store import ResponseStore
from server.jobs.background_responses import Job, events_id, stored_events
from server.jobs.durable_app import durable_of, needs_durable

_HEADERS = {name.decode(): value.decode() for name, value in STREAM_HEADERS}


class Retrieval(Fields):
    stream: bool = False
    starting_after: int = Field(-1, ge=-1)


async def start_in_background(request: Request, exchange: Exchange, raw: bytes) -> Response:
    """Whatever the request itself would be refused for, it is refused for now."""
    body, background = exchange.body, needs_durable(request, "Background responses", "background").background
    if not (body.store and service_of(request).settings.response_store_bytes):
        cause = "this server stores none (response-store-bytes is 0)" if body.store else "'store' is false"
        raise ApiError(400, f"A background response must be stored, but {cause}.", "background")
    generation = await prepare(request, body.to_request(exchange.history))
    queued = msgspec.to_builtins(new_response(generation, body, exchange.is_open)) | {"status": "queued"}
    await background.create(job := Job(queued["id"], tenant_of(request), 0, exchange.is_open, body.stream, raw, queued))
    return _following(request, job, -1) if body.stream else JsonResponse(queued)


def running_job(request: Request, response_id: str) -> Job | None:
    durable = durable_of(request)
    return durable.background.running(tenant_of(request), response_id) if durable else None


async def stream_again(request: Request, store: ResponseStore, response_id: str, after: int) -> Response:
    job = running_job(request, response_id)
    if job and job.streams:
        return _following(request, job, after)
    if durable_of(request) and not job:
        if events_id(response_id) in store:
            return Response(stored_events(store.get(events_id(response_id)), after), headers=_HEADERS)
        store.get(response_id)
    raise unsupported("stream", "Streaming a stored response, unless it was made with 'background' and 'stream',")


def _following(request: Request, job: Job, after: int) -> Response:
    return StreamingResponse(job.follow(after, service_of(request).settings.sse_keep_alive), headers=_HEADERS)
