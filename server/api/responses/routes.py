"""OpenAI's Responses, and the stored ones."""

import msgspec
from fastapi import APIRouter, Request, Response

from server.api.openapi_document import READING, RUNNING, Operation
from server.api.responses import reply
from server.api.responses.background import Retrieval, check_background, running_job, start_in_background, stream_again
from server.api.responses.body import ResponsesBody
from server.api.responses.compaction_writer import CompactedWriter, CompactionWriter
from server.api.responses.echo import new_response
from server.api.responses.stored import Item, ItemList, ItemPage
from server.api.responses.writer import Exchange, ResponseWriter
from server.errors import ApiError
from server.http.body import read_body, validated
from server.http.reply import JsonResponse, reply_response
from server.http.scope import CONTINUED, prepare, service_of, tenant_of
from server.inference.response_store import ResponseStore
from server.jobs.background_responses import RUNNING_JOB, Job
from server.jobs.durable_app import durable_of

router = APIRouter()


@router.post("/v1/responses")
@Operation(reply.Response, (*RUNNING, 507), ResponsesBody, events=(reply.ResponseEvent,))
async def create_response(request: Request) -> Response:
    """A reply to `input`, which may go on from a stored response. A WebSocket on this path takes the same requests."""
    exchange = await read_exchange(request, raw := bytearray() if durable_of(request) else None)
    if exchange.body.background and not exchange.job:
        check_background(request, exchange.body)
        # Whatever the request itself would be refused for, it is refused for now.
        generation = await prepare(request, exchange.body.to_request(exchange.history))
        response = new_response(generation, exchange.body, exchange.is_open)
        return await start_in_background(request, exchange, bytes(raw or b""), response)
    del raw
    generation = await prepare(request, exchange.body.to_request(exchange.history))
    writer = CompactionWriter if exchange.history.wants_compaction else ResponseWriter
    return reply_response(request, generation, writer(generation, exchange), exchange.body.stream)


@router.post("/v1/responses/compact")
@Operation(reply.Compacted, RUNNING, ResponsesBody)
async def compact_response(request: Request) -> Response:
    """A shorter history: the users' messages, and the model's summary of the whole."""
    exchange = await read_exchange(request)
    exchange.history.wants_compaction = True
    generation = await prepare(request, exchange.body.to_request(exchange.history))
    return reply_response(request, generation, CompactedWriter(generation, exchange), streams=False)


@router.post("/v1/responses/input_tokens")
@Operation(reply.InputCount, READING, ResponsesBody)
async def count_input_tokens(request: Request) -> Response:
    """The length of the prompt that this request would make."""
    service, exchange = service_of(request), await read_exchange(request)
    service.check_model(exchange.body.model)
    async with service.queue.place(tenant_of(request)):
        tokens = await service.tokenize(exchange.body.to_conversation(exchange.history), "input", tenant_of(request))
    return JsonResponse(reply.InputCount(len(tokens)))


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
    if (query := validated(dict(request.query_params), Retrieval)).stream:
        return await stream_again(request, response_id, query.starting_after)
    if job := running_job(request, response_id):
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


async def _cancel(request: Request, response_id: str) -> None:
    if (durable := durable_of(request)) and (job := running_job(request, response_id)):
        await durable.background.cancel(job)


async def read_exchange(request: Request, copy: bytearray | None = None) -> Exchange:
    """Reads the body, whose bytes `copy` gets too, and the history that it goes on from."""
    store, body = _store(request), await read_body(request, ResponsesBody, copy)
    job: Job | None = request.scope.get(RUNNING_JOB)
    if job and (items := await job.store.accepted_history(job.id)):
        history = body.history_from(msgspec.json.decode(items, type=list[Item]))
    elif body.refers_to_store:
        history = await store.consult(body.history)
    else:
        history = body.history(store)  # which does not touch it
    if job and body.seed in (None, -1):
        body.seed = job.accepted.seed
    body.previous_response_id = request.scope.get(CONTINUED, body.previous_response_id)
    return Exchange(body, history, store, "openresponses-version" in request.headers, job)


def _store(request: Request) -> ResponseStore:
    return service_of(request).responses.of(tenant_of(request))
