"""The model's tokenizer, in vLLM's shapes."""

from typing import Any

from fastapi import APIRouter, Request, Response
from msgspec import Struct
from pydantic import Field

from server.api.chat.conversation import ChatMessage, ConversationFields
from server.api.fields import Fields
from server.api.openapi_document import READING, Operation
from server.api.other_servers import TokenIds
from server.background import in_thread
from server.errors import ApiError
from server.http.body import read_body
from server.http.reply import JsonResponse
from server.http.scope import encoders_of, service_of, tenant_of
from server.text.choice_text import Detokenizer
from server.text.tokenizer import Tokenizer

router = APIRouter()
_MOST_CHARACTERS = 1 << 20


class TokenizeBody(ConversationFields):
    """Holds either `prompt` or `messages`."""

    model: str | None = None
    prompt: str | None = None
    messages: list[ChatMessage] = Field([], fail_fast=True)
    add_special_tokens: bool = Field(True, description="Lets the tokenizer put BOS before `prompt`.")
    return_token_strs: bool = False


class DetokenizeBody(Fields):
    model: str | None = None
    tokens: TokenIds


class Tokenized(Struct):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Detokenized(Struct):
    prompt: str


class TokenizerInfo(Struct):
    tokenizer_class: str
    vocab_size: int
    model_max_length: int
    chat_template: str | None
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    unk_token: str | None


@router.post("/tokenize")
@Operation(Tokenized, READING, TokenizeBody)
async def tokenize(request: Request) -> Response:
    """The ids that a completion of `prompt`, or a chat of `messages`, would start from."""
    service = service_of(request)
    body = await read_body(request, TokenizeBody)
    tokenizer, most = _tokenizer_of(request, body.model)
    if (body.prompt is None) == (not body.messages):
        raise ApiError(400, "Give either 'prompt' or 'messages'.", "prompt")
    async with service.queue.place(tenant_of(request)):
        if tokenizer is not service.tokenizer or not service.generates:
            tokens = await in_thread(_encode_plainly, tokenizer, body)
        elif body.prompt is None:
            tokens = await service.tokenize(body.to_conversation(), "messages", tenant_of(request))
        else:
            tokens = await service.tokenize(body.prompt, "prompt", tenant_of(request), body.add_special_tokens)
        pieces: Any = None
        if body.return_token_strs:
            pieces = await in_thread(lambda: list(map(tokenizer.backend.id_to_token, tokens)))
    return JsonResponse(Tokenized(len(tokens), most, tokens, pieces))


@router.post("/detokenize")
@Operation(Detokenized, READING, DetokenizeBody)
async def detokenize(request: Request) -> Response:
    """The text of token ids, with control tokens spelled out."""
    service = service_of(request)
    body = await read_body(request, DetokenizeBody)
    tokenizer, context = _tokenizer_of(request, body.model)
    # Each id may spell dozens of characters, so a full body would make a reply of hundreds of megabytes.
    if len(body.tokens) > (most := 16 * context):
        raise ApiError(400, f"'tokens' may hold at most {most} ids, which is 16 times the context.", "tokens")
    async with service.queue.place(tenant_of(request)):
        return JsonResponse(Detokenized(await in_thread(_spell, tokenizer, body.tokens)))


@router.get("/tokenizer_info")
@Operation(TokenizerInfo)
async def tokenizer_info(request: Request) -> Response:
    """The tokenizer's special tokens, and the chat template in use."""
    service = service_of(request)
    pretrained, template = service.tokenizer.pretrained, service.template.source if service.template else None
    special = pretrained.bos_token, pretrained.eos_token, pretrained.pad_token, pretrained.unk_token
    info = TokenizerInfo(type(pretrained).__name__, service.tokenizer.size, service.max_model_len, template, *special)
    return JsonResponse(info)


def _tokenizer_of(request: Request, model: str | None) -> tuple[Tokenizer, int]:
    """With its model's context."""
    service = service_of(request)
    for encoder in encoders_of(request):
        if model in encoder.model_names and model not in service.model_names:
            return encoder.tokenizer, encoder.max_tokens
    service.check_model(model)
    return service.tokenizer, service.max_model_len


def _encode_plainly(tokenizer: Tokenizer, body: TokenizeBody) -> list[int]:
    """A caller counts an encoder's tokens in order to cut a text, which is therefore often far too long for it."""
    if body.prompt is None:
        raise ApiError(400, "An embedding or reranking model takes only 'prompt'.", "messages")
    if len(body.prompt) > _MOST_CHARACTERS:
        raise ApiError(400, f"'prompt' may have at most {_MOST_CHARACTERS} characters for this model.", "prompt")
    return tokenizer.encode(body.prompt, body.add_special_tokens)


def _spell(tokenizer: Tokenizer, tokens: list[int]) -> str:
    if (wrong := next((token for token in tokens if not 0 <= token < tokenizer.size), None)) is not None:
        message = f"'tokens' holds the token id {wrong}, but this tokenizer's run from 0 to {tokenizer.size - 1}."
        raise ApiError(400, message, "tokens")
    detokenizer = Detokenizer(tokenizer, skip_special=False, starts_text=True)
    return "".join(map(detokenizer.push, tokens)) + detokenizer.flush()
