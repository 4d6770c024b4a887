"""OpenAI's embeddings."""

import base64
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct
from numpy.typing import NDArray

from server.api.embeddings.body import EmbeddingBody
from server.api.encoder_usage import EmbeddingUsage, count_encoded
from server.api.openapi_document import RUNNING, Operation
from server.background import in_thread
from server.errors import ApiError
from server.http.body import read_body
from server.http.reply import JsonResponse
from server.http.scope import caller_of, while_wanted
from server.inference.embedder import Embedder

_ENCODE_IN_LOOP_VALUES = 1 << 14  # below this, writing the reply is quicker than a trip to a thread

router = APIRouter()


class Embedding(Struct, tag_field="object", tag="embedding"):
    index: int
    embedding: Annotated[list[float] | str, Meta(description="As a string: little-endian float32 in base64.")]


class Embeddings(Struct, tag_field="object", tag="list"):
    data: list[Embedding]
    model: str
    usage: EmbeddingUsage


@router.post("/v1/embeddings")
@Operation(Embeddings, RUNNING, EmbeddingBody)
async def create_embeddings(request: Request) -> Response:
    """Vectors from the embedding model."""
    body = await read_body(request, EmbeddingBody)
    embedder: Embedder | None = request.app.state.embedder
    if embedder is None:
        message = "This server has no embedding model. Start it with --embedding-model NAME to serve embeddings."
        raise ApiError(400, message, "model")
    asked, caller = body.to_request(embedder.max_tokens), caller_of(request, body.priority)
    vectors, tokens = await while_wanted(request, embedder.embed(asked, caller))
    usage = count_encoded(request, tokens)
    if vectors.size < _ENCODE_IN_LOOP_VALUES:
        return _reply(embedder.model_name, vectors, usage, body.encoding_format)
    return await in_thread(_reply, embedder.model_name, vectors, usage, body.encoding_format)


def _reply(model: str, vectors: NDArray[np.float32], usage: EmbeddingUsage, encoding: str) -> Response:
    def spell(vector: NDArray[np.float32]) -> Any:
        return vector.tolist() if encoding == "float" else base64.b64encode(vector.astype("<f4").tobytes()).decode()

    data = [Embedding(index, spell(row)) for index, row in enumerate(vectors)]
    return JsonResponse(Embeddings(data, model, usage))
