"""OpenAI's text completions."""

from fastapi import APIRouter, Request, Response

from server.api.completions.body import CompletionBody
from server.api.completions.writer import TextWriter
from server.http.body import read_body
from server.http.reply import Reply
from server.http.scope import prepare

router = APIRouter()


@router.post("/v1/completions")
async def create_completion(request: Request) -> Response:
    """A continuation of `prompt`: text, token ids, or a batch of either."""
    body = await read_body(request, CompletionBody)
    generation = await prepare(request, body.to_request())
    return Reply(generation, TextWriter(generation, body.stream_options), body.stream)
