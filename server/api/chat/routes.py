"""OpenAI's chat completions."""

from fastapi import APIRouter, Request, Response

from server.api.chat.body import ChatBody
from server.api.chat.writer import ChatWriter
from server.http.body import read_body
from server.http.reply import Reply
from server.http.scope import prepare

router = APIRouter()


@router.post("/v1/chat/completions")
async def create_chat_completion(request: Request) -> Response:
    """A reply to `messages`, rendered with the model's chat template."""
    body = await read_body(request, ChatBody)
    generation = await prepare(request, body.to_request())
    return Reply(generation, ChatWriter(generation, body.stream_options), body.stream)
