"""OpenAI's Responses, and the stored ones."""

import msgspec
from fastapi import APIRouter, Request, Response
from pydantic import Field

from server.api.fields import Fields
from server.api.front_end import front_end_of, http_response, respond_over_http, tenant_of
from server.api.openapi_document import READING, RUNNING, Operation
from server.api.responses import reply
from server.api.responses.answers import COMPACTION, INPUT_COUNT
from server.api.responses.background import respond_or_queue
from server.api.responses.body import ResponsesBody
from server.api.responses.stored import ItemList, ItemPage
from server.errors import ApiError, unsupported
from server.http.body import read_body, validated
from server.http.reply import JsonResponse
from server.http.request_log import caller_of
from server.http.sse import STREAM_HEADERS
from server.inference.response_store import ResponseStore
from server.jobs.background_responses import BackgroundResponse, stored_events

router = APIRouter()


class Retrieval(Fields):
    """The query of a request for a stored response."""

    stream: bool = False
    starting_after: int = Field(-1, ge=-1)


@router.post("/v1/responses")
@Operation(reply.Response, (*RUNNING, 507), ResponsesBody, events=(reply.ResponseEvent,))
async def create_response(request: Request) -> Response:
    """A reply to `input`, which may go on from a stored response. A WebSocket on this path takes the same requests."""
    front_end = front_end_of(request)
    raw = bytearray()  # needed only where the request may have to be stored
    body = await read_body(request, ResponsesBody, front_end.settings, raw if front_end.stored_work else None)
    is_open = "openresponses-version" in request.headers
    return http_response(request, respond_or_queue(front_end, body, raw, caller_of(request.scope), is_open))


@router.post("/v1/responses/compact")
@Operation(reply.Compacted, RUNNING, ResponsesBody)
async def compact_response(request: Request) -> Response:
    """A shorter history: the users' messages, and the model's summary of the whole."""
    return await respond_over_http(request, COMPACTION)


@router.post("/v1/responses/input_tokens")
@Operation(reply.InputCount, READING, ResponsesBody)
async def count_input_tokens(request: Request) -> Response:
    """The length of the prompt that this request would make."""
    return await respond_over_http(request, INPUT_COUNT)


@router.get("/v1/responses/{response_id}/input_items")
@Operation(ItemList, (400, 404))
async def list_input_items(request: Request, response_id: str) -> Response:
    """The items that a stored response was made from. The query may hold `limit`, `order` and `after`."""
    page = validated(dict(request.query_params), ItemPage)
    return JsonResponse(await _store(request).consult(lambda store: page.of(store.get(response_id))))


@router.get("/v1/responses/{response_id}")
@Operation(reply.Response, (400, 404))
async def get_response(request: Request, response_id: str) -> Response:
    """A stored response. One that was made with `background` and `stream` takes `stream` and `starting_after`."""
    query = validated(dict(request.query_params), Retrieval)
    if query.stream:
        return await _stream_again(request, response_id, query.starting_after)
    if job := _running(request, response_id):
        return JsonResponse(job.response)
    stored = await _store(request).consult(lambda store: store.response(response_id))
    return Response(stored, media_type=JsonResponse.media_type)


@router.post("/v1/responses/{response_id}/cancel")
@Operation(reply.Response, (400, 404, 503, 507))
async def cancel_response(request: Request, response_id: str) -> Response:
    """Stops a background response. One that has ended stays as it is."""
    await _cancel(request, response_id)
    stored = await _store(request).consult(lambda store: store.response(response_id))
    if not msgspec.json.decode(stored)["background"]:
        raise ApiError(400, "Only a response that was made with 'background' can be cancelled.")
    return Response(stored, media_type=JsonResponse.media_type)


@router.delete("/v1/responses/{response_id}")
@Operation(reply.DeletedResponse, (404, 503, 507))
async def delete_response(request: Request, response_id: str) -> Response:
    """Forgets a stored response. Those that went on from it keep their whole conversation."""
    await _cancel(request, response_id)
    await _store(request).consult(lambda store: store.delete(response_id))
    return JsonResponse(reply.DeletedResponse(response_id))


async def _stream_again(request: Request, response_id: str, after: int) -> Response:
    """The events of a background response that follow a sequence number, whether it still runs or has ended."""
    job = _running(request, response_id)
    stored_work = front_end_of(request).stored_work
    if job and job.accepted.streams:
        return http_response(request, job.follow(caller_of(request.scope), after))
    if stored_work and not job:
        events = await stored_work.responses.of(tenant_of(request)).events(response_id)
        if events:
            headers = {name.decode(): value.decode() for name, value in STREAM_HEADERS}
            return Response(stored_events(events, after), headers=headers)
    raise unsupported("stream", "Streaming a stored response, unless it was made with 'background' and 'stream',")


def _running(request: Request, response_id: str) -> BackgroundResponse | None:
    """The caller's background response with this id, if it has not ended."""
    stored_work = front_end_of(request).stored_work
    return stored_work.background.running(tenant_of(request), response_id) if stored_work else None


async def _cancel(request: Request, response_id: str) -> None:
    """Stops the caller's background response with this id, if it is running."""
    stored_work = front_end_of(request).stored_work
    if stored_work and (job := _running(request, response_id)):
        await stored_work.background.cancel(job)


def _store(request: Request) -> ResponseStore:
    return front_end_of(request).models.responses.of(tenant_of(request))
