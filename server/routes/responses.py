"""OpenAI's Responses, and the stored ones."""

from fastapi import APIRouter, Request, Response

from server.body import read_body
from server.errors import unsupported
from server.protocols.responses import ResponsesBody
from server.protocols.responses_writer import ResponseWriter
from server.reply import JsonResponse, Reply
from server.response_store import ResponseStore
from server.routes import service_of, tenant_of, while_wanted

router = APIRouter()


@router.post("/v1/responses")
async def create_response(request: Request) -> Response:
    """A reply to `input`, which may go on from a stored response."""
    service, store = service_of(request), _store(request)
    body = await read_body(request, ResponsesBody, service.settings)
    history = await store.consult(body.history)
    generation = await while_wanted(request, service.prepare(body.to_request(history), tenant_of(request)))
    writer = ResponseWriter(generation, service.model_name, body, history, store)
    return Reply(generation, writer, body.stream, service.settings.sse_keep_alive)


@router.get("/v1/responses/{response_id}")
async def get_response(request: Request, response_id: str) -> Response:
    """A stored response."""
    if request.query_params.get("stream") == "true":
        raise unsupported("stream", "Streaming a stored response")
    stored = await _store(request).consult(lambda store: store.get(response_id))
    return Response(stored.response, media_type=JsonResponse.media_type)


@router.delete("/v1/responses/{response_id}")
async def delete_response(request: Request, response_id: str) -> Response:
    """Forgets a stored response. Those that went on from it keep their own copy of the conversation."""
    await _store(request).consult(lambda store: store.delete(response_id))
    return JsonResponse({"id": response_id, "object": "response", "deleted": True})


def _store(request: Request) -> ResponseStore:
    return service_of(request).responses.of(tenant_of(request))
