"""The replies of completions, embeddings and the small routes, for the document. The tests hold real ones to them."""

from typing import Literal, get_type_hints

from pydantic import BaseModel, Field, create_model

from engine.messages import Stats


class Error(BaseModel):
    message: str
    type: Literal["invalid_request_error", "rate_limit_error", "server_error"]
    param: str | None
    code: str | None


class ErrorReply(BaseModel):
    error: Error


class CachedTokens(BaseModel):
    cached_tokens: int


class ReasoningTokens(BaseModel):
    reasoning_tokens: int


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: CachedTokens
    completion_tokens_details: ReasoningTokens


class _Envelope(BaseModel):
    id: str
    created: int
    model: str
    usage: Usage | None = Field(None, description="In a stream, only with stream_options.include_usage.")


class TextLogprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TextChoice(BaseModel):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: Literal["stop", "length"] | None


class TextReply(_Envelope):
    object: Literal["text_completion"]
    choices: list[TextChoice]


class TokenLogprob(BaseModel):
    token: str
    logprob: float
    bytes: list[int]


class ChosenToken(TokenLogprob):
    top_logprobs: list[TokenLogprob]


class ChatLogprobs(BaseModel):
    content: list[ChosenToken]
    refusal: None


class CalledFunction(BaseModel):
    name: str
    arguments: str


class ReplyCall(BaseModel):
    id: str
    type: Literal["function"]
    function: CalledFunction


class ReplyMessage(BaseModel):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning: str | None = None
    tool_calls: list[ReplyCall] | None = None


class ChatChoice(BaseModel):
    index: int
    message: ReplyMessage
    logprobs: ChatLogprobs | None
    finish_reason: Literal["stop", "length", "tool_calls"]


class ChatReply(_Envelope):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class FunctionDelta(BaseModel):
    name: str | None = None
    arguments: str


class CallDelta(BaseModel):
    """A call's first delta has its id, type and name."""

    index: int
    id: str | None = None
    type: Literal["function"] | None = None
    function: FunctionDelta


class ChatDelta(BaseModel):
    role: Literal["assistant"] | None = None
    content: str | None = None
    reasoning: str | None = None
    tool_calls: list[CallDelta] | None = None


class ChunkChoice(BaseModel):
    index: int
    delta: ChatDelta
    logprobs: ChatLogprobs | None
    finish_reason: Literal["stop", "length", "tool_calls"] | None


class ChatChunk(_Envelope):
    object: Literal["chat.completion.chunk"]
    choices: list[ChunkChoice]


class Embedding(BaseModel):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str = Field(description="As a string: little-endian float32 in base64.")


class EmbeddingUsage(BaseModel):
    prompt_tokens: int
    total_tokens: int


class Embeddings(BaseModel):
    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: EmbeddingUsage


class Tokenized(BaseModel):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Detokenized(BaseModel):
    prompt: str


class TokenizerInfo(BaseModel):
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    unk_token: str | None
    tokenizer_class: str
    vocab_size: int
    model_max_length: int
    chat_template: str | None


class Model(BaseModel):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int


class ModelList(BaseModel):
    object: Literal["list"]
    data: list[Model]


class _CachePlan(BaseModel):
    directive: Literal["auto", "bytes", "none"]
    budget_bytes: int | None
    reserve_bytes: int
    block_bytes: int
    block_tokens: int
    blocks: int | None = Field(description="Null when the pool is unbounded.")
    slab_blocks: int


CacheStats = create_model("CacheStats", __base__=_CachePlan, **get_type_hints(Stats))


class KeyUsage(BaseModel):
    key: str | None = Field(description="The key's public name. Null on a server without keys.")
    requests: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


class CacheReset(BaseModel):
    dropped_blocks: int


class Version(BaseModel):
    version: str


class Health(BaseModel):
    status: Literal["ok"]
