"""OpenAI's chat completions."""

from fastapi import APIRouter, Request, Response

from server.api.chat.body import ChatBody
from server.api.chat.writer import ChatChunk, ChatReply, ChatWriter
from server.api.openapi_document import RUNNING, Operation
from server.http.body import read_body
from server.http.error_reply import ErrorReply
from server.http.reply import reply_response
from server.http.scope import prepare

router = APIRouter()


@router.post("/v1/chat/completions")
@Operation(ChatReply, RUNNING, ChatBody, events=(ChatChunk, ErrorReply))
async def create_chat_completion(request: Request) -> Response:
    """A reply to `messages`, rendered with the model's chat template."""
    body = await read_body(request, ChatBody)
    generation = await prepare(request, body.to_request())
    return reply_response(request, generation, ChatWriter(generation, body), body.stream)
