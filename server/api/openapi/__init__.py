"""Completes FastAPI's OpenAPI document. The routes read and write their own JSON, so it knows none of their shapes."""

from http import HTTPStatus
from typing import Any, NamedTuple

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from config.settings import Settings
from config.version import __version__
from server.api.chat.body import ChatBody
from server.api.completions.body import CompletionBody
from server.api.embeddings.body import EmbeddingBody
from server.api.messages.body import CountTokensBody, MessagesBody
from server.api.openapi import block_shapes as blocks
from server.api.openapi import shapes
from server.api.responses.body import ResponsesBody
from server.api.tokens import DetokenizeBody, TokenizeBody
from server.http.keys import is_public

Shape = type[BaseModel]


class Operation(NamedTuple):
    reply: Shape
    errors: tuple[int, ...] = ()
    body: Shape | None = None
    events: tuple[Shape, ...] = ()
    error: Shape = shapes.ErrorReply


_READING = (400, 404, 408, 413, 429)
_RUNNING = (*_READING, 500, 503)
_MESSAGE_EVENTS = (blocks.MessageEvent, blocks.MessagesError)

OPERATIONS = {  # by the name of the route's function
    "create_chat_completion": Operation(shapes.ChatReply, _RUNNING, ChatBody, (shapes.ChatChunk, shapes.ErrorReply)),
    "create_completion": Operation(shapes.TextReply, _RUNNING, CompletionBody, (shapes.TextReply, shapes.ErrorReply)),
    "create_response": Operation(blocks.Response, _RUNNING, ResponsesBody, (blocks.ResponseEvent,)),
    "get_response": Operation(blocks.Response, (400, 404)),
    "delete_response": Operation(blocks.DeletedResponse, (404,)),
    "create_message": Operation(blocks.Message, _RUNNING, MessagesBody, _MESSAGE_EVENTS, blocks.MessagesError),
    "count_tokens": Operation(blocks.TokenCount, _READING, CountTokensBody, error=blocks.MessagesError),
    "create_embeddings": Operation(shapes.Embeddings, _RUNNING, EmbeddingBody),
    "tokenize": Operation(shapes.Tokenized, _READING, TokenizeBody),
    "detokenize": Operation(shapes.Detokenized, _READING, DetokenizeBody),
    "tokenizer_info": Operation(shapes.TokenizerInfo),
    "list_models": Operation(shapes.ModelList),
    "get_model": Operation(shapes.Model, (404,)),
    "cache_stats": Operation(shapes.CacheStats, (503,)),
    "reset_cache": Operation(shapes.CacheReset, (503,)),
    "usage": Operation(shapes.KeyUsage),
    "get_version": Operation(shapes.Version),
    "health": Operation(shapes.Health, (503,)),
    "liveness": Operation(shapes.Health),
}

_SECURITY = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}
_REFERENCE = "#/components/schemas/{model}"
_DESCRIPTION = (
    "An inference server that speaks OpenAI's and Anthropic's protocols. In a request, null means absent and unknown "
    "fields are ignored. Every reply has an `x-request-id` header."
)
_SUCCESS = (
    "The reply or, with `stream`, server-sent events. The schema of a stream is that of each event's data, apart from "
    "the `[DONE]` that ends a stream of completions."
)


def describe(document: dict[str, Any], settings: Settings) -> dict[str, Any]:
    used = {shape for op in OPERATIONS.values() for shape in (op.reply, op.error, op.body, *op.events) if shape}
    found, schemas = models_json_schema([(shape, "validation") for shape in used], ref_template=_REFERENCE)

    def as_json(shape: Shape) -> dict[str, Any]:
        return {"application/json": {"schema": found[shape, "validation"]}}

    for path, methods in document["paths"].items():
        for entry in methods.values():
            operation = OPERATIONS[entry["operationId"]]
            refusals = {403} if is_public(path, settings) else {401, 403}
            if 401 in refusals:  # the empty requirement says that a caller may do without
                entry["security"] = [{name: []} for name in _SECURITY] + ([] if settings.api_key else [{}])
            if operation.body:
                entry["requestBody"] = {"required": True, "content": as_json(operation.body)}
            success: dict[str, Any] = {"description": "The reply.", "content": as_json(operation.reply)}
            if events := [found[shape, "validation"] for shape in operation.events]:
                success["description"] = _SUCCESS
                success["content"]["text/event-stream"] = {"schema": {"anyOf": events}}
            entry["responses"] = {"200": success} | {
                str(status): {"description": HTTPStatus(status).phrase, "content": as_json(operation.error)}
                for status in sorted({*operation.errors, *refusals})
            }
    document["info"] |= {"version": __version__, "description": _DESCRIPTION}
    document["components"] = {"schemas": schemas["$defs"], "securitySchemes": _SECURITY}
    return document
