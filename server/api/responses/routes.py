"""OpenAI's Responses, and the stored ones."""

from fastapi import APIRouter, Request, Response

from server.api.openapi_document import RUNNING, Operation
from server.api.responses import reply
from server.api.responses.body import ResponsesBody
from server.api.responses.writer import ResponseWriter
from server.errors import unsupported
from server.http.body import read_body
from server.http.reply import JsonResponse, Reply
from server.http.scope import prepare, service_of, tenant_of
from server.inference.response_store import ResponseStore

router = APIRouter()


@router.post("/v1/responses")
@Operation(reply.Response, RUNNING, ResponsesBody, events=(reply.ResponseEvent,))
async def create_response(request: Request) -> Response:
    """A reply to `input`, which may go on from a stored response."""
    store = _store(request)
    body = await read_body(request, ResponsesBody)
    history = await store.consult(body.history)
    generation = await prepare(request, body.to_request(history))
    writer = ResponseWriter(generation, body, history, store)
    return Reply(generation, writer, body.stream)


@router.get("/v1/responses/{response_id}")
@Operation(reply.Response, (400, 404))
async def get_response(request: Request, response_id: str) -> Response:
    """A stored response."""
    if request.query_params.get("stream") == "true":
        raise unsupported("stream", "Streaming a stored response")
    stored = await _store(request).consult(lambda store: store.get(response_id))
    return Response(stored.response, media_type=JsonResponse.media_type)


@router.delete("/v1/responses/{response_id}")
@Operation(reply.DeletedResponse, (404,))
async def delete_response(request: Request, response_id: str) -> Response:
    """Forgets a stored response. Those that went on from it keep their own copy of the conversation."""
    await _store(request).consult(lambda store: store.delete(response_id))
    return JsonResponse(reply.DeletedResponse(response_id))


def _store(request: Request) -> ResponseStore:
    return service_of(request).responses.of(tenant_of(request))
