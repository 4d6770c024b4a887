"""Anthropic's Messages."""

from fastapi import APIRouter, Request, Response
from msgspec import Struct

from server.api.messages.body import CountTokensBody, MessagesBody
from server.api.messages.writer import Message, MessageEvent, MessageWriter
from server.api.openapi_document import READING, RUNNING, Operation
from server.http.body import read_body
from server.http.error_reply import MessagesError
from server.http.reply import JsonResponse, reply_response
from server.http.scope import prepare, service_of, tenant_of

router = APIRouter()


class TokenCount(Struct):
    input_tokens: int


@router.post("/v1/messages")
@Operation(Message, RUNNING, MessagesBody, events=(MessageEvent, MessagesError), error=MessagesError)
async def create_message(request: Request) -> Response:
    """A reply to `messages`, in Anthropic's protocol."""
    body = await read_body(request, MessagesBody)
    generation = await prepare(request, body.to_request())
    writer = MessageWriter(generation, body.thinks and body.shows_thinking)
    return reply_response(request, generation, writer, body.stream)


@router.post("/v1/messages/count_tokens")
@Operation(TokenCount, READING, CountTokensBody, error=MessagesError)
async def count_tokens(request: Request) -> Response:
    """The length of the prompt that these messages and tools would make."""
    service = service_of(request)
    body = await read_body(request, CountTokensBody)
    service.check_model(body.model)
    async with service.queue.place(tenant_of(request)):
        return JsonResponse(
            TokenCount(len(await service.tokenize(body.to_conversation(), "messages", tenant_of(request))))
        )
