"""OpenAI's chat and text completions."""

from fastapi import APIRouter, Request, Response

from server.body import read_body
from server.protocols.chat import ChatBody, ChatWriter
from server.protocols.completions import CompletionBody, TextWriter
from server.protocols.openai import CompletionWriter
from server.reply import Reply
from server.routes import service_of, tenant_of, while_wanted

router = APIRouter()


@router.post("/v1/chat/completions")
async def create_chat_completion(request: Request) -> Response:
    """A reply to `messages`, rendered with the model's chat template."""
    return await _complete(request, await read_body(request, ChatBody, service_of(request).settings), ChatWriter)


@router.post("/v1/completions")
async def create_completion(request: Request) -> Response:
    """A continuation of `prompt`: text, token ids, or a batch of either."""
    return await _complete(request, await read_body(request, CompletionBody, service_of(request).settings), TextWriter)


async def _complete(request: Request, body: ChatBody | CompletionBody, writer: type[CompletionWriter]) -> Response:
    service = service_of(request)
    generation = await while_wanted(request, service.prepare(body.to_request(), tenant_of(request)))
    wording = writer(generation, service.model_name, body.stream_options)
    return Reply(generation, wording, body.stream, service.settings.sse_keep_alive)
