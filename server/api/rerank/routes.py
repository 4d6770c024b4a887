"""Reranking and scores, in vLLM's shapes."""

import time
import uuid

from fastapi import APIRouter, Request, Response
from msgspec import UNSET, Struct, UnsetType

from server.api.encoder_usage import EmbeddingUsage, count_encoded
from server.api.openapi_document import RUNNING, Operation
from server.api.rerank.body import RerankBody, ScoreBody
from server.errors import ApiError
from server.http.body import read_body
from server.http.reply import JsonResponse
from server.http.scope import caller_of, while_wanted
from server.inference.reranker import Reranker

router = APIRouter()


class RankedText(Struct):
    text: str


class Ranked(Struct):
    index: int
    relevance_score: float
    document: RankedText | UnsetType = UNSET


class Reranking(Struct):
    id: str
    model: str
    results: list[Ranked]
    usage: EmbeddingUsage


class Score(Struct, tag_field="object", tag="score"):
    index: int
    score: float


class Scores(Struct, tag_field="object", tag="list"):
    id: str
    created: int
    model: str
    data: list[Score]
    usage: EmbeddingUsage


@router.post("/rerank", include_in_schema=False)
@router.post("/v2/rerank", include_in_schema=False)
@router.post("/v1/rerank")
@Operation(Reranking, RUNNING, RerankBody)
async def rerank(request: Request) -> Response:
    """The documents by their relevance to `query`, the best first."""
    body = await read_body(request, RerankBody)
    model, scores, usage = await _score(request, body)
    best = sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n or None]
    results = [Ranked(i, scores[i], RankedText(body.documents[i]) if body.return_documents else UNSET) for i in best]
    return JsonResponse(Reranking(f"rerank-{uuid.uuid4().hex}", model, results, usage))


@router.post("/score", include_in_schema=False)
@router.post("/v1/score")
@Operation(Scores, RUNNING, ScoreBody)
async def score(request: Request) -> Response:
    """A score for each text of `text_2`, against the one of `text_1` or against its own there."""
    model, scores, usage = await _score(request, await read_body(request, ScoreBody))
    data = [Score(index, value) for index, value in enumerate(scores)]
    return JsonResponse(Scores(f"score-{uuid.uuid4().hex}", int(time.time()), model, data, usage))


async def _score(request: Request, body: RerankBody | ScoreBody) -> tuple[str, list[float], EmbeddingUsage]:
    reranker: Reranker | None = request.app.state.reranker
    if reranker is None:
        raise ApiError(400, "This server has no reranker. Start it with --reranker-model NAME to serve one.", "model")
    asked, caller = body.to_request(reranker.max_tokens), caller_of(request, body.priority)
    scores, tokens = await while_wanted(request, reranker.score(asked, caller))
    return reranker.model_name, scores, count_encoded(request, tokens)
