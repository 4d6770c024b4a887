"""Counts what an embedding or reranking model has read for a request."""

from fastapi import Request
from msgspec import Struct

from server.http.request_log import log_fields
from server.http.scope import service_of, tenant_of


class EmbeddingUsage(Struct):
    prompt_tokens: int
    total_tokens: int


def count_encoded(request: Request, tokens: int) -> EmbeddingUsage:
    service_of(request).metrics.count_embedding(tenant_of(request), tokens)
    log_fields(request.scope)["prompt_tokens"] = tokens
    return EmbeddingUsage(tokens, tokens)
