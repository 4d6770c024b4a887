"""OpenAI's chat completions."""

from fastapi import APIRouter, Request, Response

from server.api.chat.body import ChatBody
from server.api.chat.writer import ChatChunk, ChatReply, ChatWriter
from server.api.completions.routes import broken_off_completion
from server.api.front_end import respond_over_http
from server.api.openapi_document import RUNNING, Operation
from server.errors import ErrorReply
from server.inference.api_caller import ApiCaller
from server.inference.loaded_model import LoadedModel
from server.inference.models import Handler
from server.inference.reply import GenerationReply, Reply

router = APIRouter()


async def answer_chat(model: LoadedModel, body: ChatBody, caller: ApiCaller) -> Reply:
    generation = await model.prepare(body.to_request(), caller)
    return GenerationReply(generation, ChatWriter(generation, body), body.stream, caller.log)


CHAT = Handler(ChatBody, answer_chat, generates=True, broken_off=broken_off_completion)


@router.post("/v1/chat/completions")
@Operation(ChatReply, RUNNING, ChatBody, events=(ChatChunk, ErrorReply))
async def create_chat_completion(request: Request) -> Response:
    """A reply to `messages`, rendered with the model's chat template."""
    return await respond_over_http(request, CHAT)
