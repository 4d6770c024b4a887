"""Anthropic's Messages."""

from fastapi import APIRouter, Request, Response

from server.api.messages.body import CountTokensBody, MessagesBody
from server.api.messages.writer import MessageWriter
from server.http.body import read_body
from server.http.reply import JsonResponse, Reply
from server.http.scope import prepare, service_of, tenant_of

router = APIRouter()


@router.post("/v1/messages")
async def create_message(request: Request) -> Response:
    """A reply to `messages`, in Anthropic's protocol."""
    body = await read_body(request, MessagesBody)
    generation = await prepare(request, body.to_request())
    writer = MessageWriter(generation, body.thinks)
    return Reply(generation, writer, body.stream)


@router.post("/v1/messages/count_tokens")
async def count_tokens(request: Request) -> Response:
    """The length of the prompt that these messages and tools would make."""
    service = service_of(request)
    body = await read_body(request, CountTokensBody)
    service.check_model(body.model)
    async with service.queue.place(tenant_of(request)):
        return JsonResponse({"input_tokens": len(await service.tokenize(body.to_conversation(), "messages"))})
