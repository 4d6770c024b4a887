"""OpenAI's text completions."""

from fastapi import APIRouter, Request, Response
from msgspec import Struct

from server.api.completions.body import CompletionBody
from server.api.completions.writer import TextReply, TextWriter
from server.api.front_end import respond_over_http
from server.api.openapi_document import RUNNING, Operation
from server.errors import ApiError, ErrorReply, openai_error
from server.inference.api_caller import ApiCaller
from server.inference.loaded_model import LoadedModel
from server.inference.models import Handler
from server.inference.reply import EndOfStream, GenerationReply, Reply

router = APIRouter()


async def answer_completion(model: LoadedModel, body: CompletionBody, caller: ApiCaller) -> Reply:
    generation = await model.prepare(body.to_request(), caller)
    return GenerationReply(generation, TextWriter(generation, body), body.stream, caller.log)


def broken_off_completion(error: ApiError, _count: int) -> list[Struct]:
    """The last events of a stream of text or chat completions whose replica has been lost."""
    return [openai_error(error), EndOfStream()]


COMPLETIONS = Handler(CompletionBody, answer_completion, generates=True, broken_off=broken_off_completion)


@router.post("/v1/completions")
@Operation(TextReply, RUNNING, CompletionBody, events=(TextReply, ErrorReply))
async def create_completion(request: Request) -> Response:
    """A continuation of `prompt`: text, token ids, or a batch of either."""
    return await respond_over_http(request, COMPLETIONS)
