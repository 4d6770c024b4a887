"""OpenAI's text completions."""

from fastapi import APIRouter, Request, Response

from server.api.completions.body import CompletionBody
from server.api.completions.writer import TextReply, TextWriter
from server.api.openapi_document import RUNNING, Operation
from server.http.body import read_body
from server.http.error_reply import ErrorReply
from server.http.reply import reply_response
from server.http.scope import prepare

router = APIRouter()


@router.post("/v1/completions")
@Operation(TextReply, RUNNING, CompletionBody, events=(TextReply, ErrorReply))
async def create_completion(request: Request) -> Response:
    """A continuation of `prompt`: text, token ids, or a batch of either."""
    body = await read_body(request, CompletionBody)
    generation = await prepare(request, body.to_request())
    return reply_response(request, generation, TextWriter(generation, body), body.stream)
