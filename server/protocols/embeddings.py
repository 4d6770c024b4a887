"""OpenAI's embeddings protocol."""

import base64
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import APIRouter, Request, Response
from numpy.typing import NDArray
from pydantic import Field, StrictInt, ValidationError, ValidatorFunctionWrapHandler, field_validator

from engine.messages import Caller
from server.background import in_thread
from server.body import read_body
from server.embedder import Embedder, EmbeddingRequest
from server.errors import ApiError
from server.protocols.caller_fields import PriorityField
from server.reply import JsonResponse
from server.request_log import log_fields
from server.routes import service_of, tenant_of, while_wanted

_MAX_INPUTS = 2048  # the protocol's own limit
_ENCODE_IN_LOOP_VALUES = 1 << 14  # below this, writing the reply is quicker than a trip to a thread

_Ids = Annotated[list[StrictInt], Field(min_length=1, fail_fast=True)]
_BATCH = Field(min_length=1, max_length=_MAX_INPUTS, fail_fast=True)

router = APIRouter()


class EmbeddingBody(PriorityField):
    model: str | None = None
    input: str | Annotated[list[str], _BATCH] | _Ids | Annotated[list[_Ids], _BATCH]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1, description="Keeps the leading values, normalized again if they were.")
    prompt_name: str | None = Field(None, description="One of the model's own prompts, such as `query`.")
    truncate_prompt_tokens: int | None = Field(
        None, ge=-1, description="Keeps this many tokens of each input. -1 keeps as many as the model takes."
    )

    @field_validator("input", mode="wrap")
    @classmethod
    def _name_the_shapes(cls, value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(
                f"Input should be a string or a list of token ids, or a list of 1 to {_MAX_INPUTS} of either, "
                "and none of them empty"
            ) from None

    def to_request(self, max_tokens: int) -> EmbeddingRequest:
        given: Any = self.input
        return EmbeddingRequest(
            model=self.model,
            inputs=[given] if isinstance(given, str) or isinstance(given[0], int) else given,
            dimensions=self.dimensions,
            prompt_name=self.prompt_name,
            truncate=max_tokens if self.truncate_prompt_tokens == -1 else self.truncate_prompt_tokens or None,
        )


@router.post("/v1/embeddings")
async def create_embeddings(request: Request) -> Response:
    """Vectors from the model that `--embedding-model` names."""
    service, tenant = service_of(request), tenant_of(request)
    body = await read_body(request, EmbeddingBody, service.settings)
    embedder: Embedder | None = request.app.state.embedder
    if embedder is None:
        message = "This server has no embedding model. Start it with --embedding-model NAME to serve embeddings."
        raise ApiError(400, message, "model")
    asked, caller = body.to_request(embedder.max_tokens), Caller(tenant, body.priority)
    vectors, tokens = await while_wanted(request, embedder.embed(asked, caller))
    service.metrics.count_embedding(tenant, tokens)
    log_fields(request.scope)["prompt_tokens"] = tokens
    if vectors.size < _ENCODE_IN_LOOP_VALUES:
        return _reply(embedder.model_name, vectors, tokens, body.encoding_format)
    return await in_thread(_reply, embedder.model_name, vectors, tokens, body.encoding_format)


def _reply(model: str, vectors: NDArray[np.float32], tokens: int, encoding: str) -> Response:
    def spell(vector: NDArray[np.float32]) -> Any:
        return vector.tolist() if encoding == "float" else base64.b64encode(vector.astype("<f4").tobytes()).decode()

    data = [{"object": "embedding", "index": index, "embedding": spell(row)} for index, row in enumerate(vectors)]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return JsonResponse({"object": "list", "data": data, "model": model, "usage": usage})
