"""Anthropic's Messages."""

from fastapi import APIRouter, Request, Response

from server.body import read_body
from server.protocols.messages import CountTokensBody, MessagesBody
from server.protocols.messages_writer import MessageWriter
from server.reply import JsonResponse, Reply
from server.routes import service_of, tenant_of, while_wanted

router = APIRouter()


@router.post("/v1/messages")
async def create_message(request: Request) -> Response:
    """A reply to `messages`, in Anthropic's protocol."""
    service = service_of(request)
    body = await read_body(request, MessagesBody, service.settings)
    generation = await while_wanted(request, service.prepare(body.to_request(), tenant_of(request)))
    writer = MessageWriter(generation, service.model_name, body.thinks)
    return Reply(generation, writer, body.stream, service.settings.sse_keep_alive)


@router.post("/v1/messages/count_tokens")
async def count_tokens(request: Request) -> Response:
    """The length of the prompt that these messages and tools would make."""
    service = service_of(request)
    body = await read_body(request, CountTokensBody, service.settings)
    service.check_model(body.model)
    async with service.queue.place(tenant_of(request)):
        return JsonResponse({"input_tokens": len(await service.tokenize(body.to_conversation(), "messages"))})
