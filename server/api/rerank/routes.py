"""Reranking and scores, in vLLM's shapes."""

import time
import uuid

from fastapi import APIRouter, Request, Response
from msgspec import UNSET, Struct, UnsetType

from server.api.embeddings.routes import EmbeddingUsage, count_encoded
from server.api.front_end import respond_over_http
from server.api.openapi_document import RUNNING, Operation
from server.api.rerank.body import RerankBody, ScoreBody
from server.errors import ApiError
from server.inference.api_caller import ApiCaller
from server.inference.loaded_model import LoadedModel
from server.inference.models import Handler
from server.inference.reply import Reply, ValueReply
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


async def answer_rerank(model: LoadedModel, body: RerankBody, caller: ApiCaller) -> Reply:
    reranker = _reranker_of(model)
    scores, tokens = await reranker.score(body.to_request(reranker.max_tokens), caller.for_worker(body.priority))
    best_first = sorted(range(len(scores)), key=lambda index: -scores[index])
    results = [
        Ranked(index, scores[index], RankedText(body.documents[index]) if body.return_documents else UNSET)
        for index in best_first[: body.top_n or None]
    ]
    usage = count_encoded(model, caller, tokens)
    return ValueReply(Reranking(f"rerank-{uuid.uuid4().hex}", reranker.model_name, results, usage), tokens)


async def answer_score(model: LoadedModel, body: ScoreBody, caller: ApiCaller) -> Reply:
    reranker = _reranker_of(model)
    scores, tokens = await reranker.score(body.to_request(reranker.max_tokens), caller.for_worker(body.priority))
    data = [Score(index, value) for index, value in enumerate(scores)]
    usage = count_encoded(model, caller, tokens)
    return ValueReply(Scores(f"score-{uuid.uuid4().hex}", int(time.time()), reranker.model_name, data, usage), tokens)


RERANK = Handler(RerankBody, answer_rerank, role="reranker")
SCORE = Handler(ScoreBody, answer_score, role="reranker")


@router.post("/rerank", include_in_schema=False)
@router.post("/v2/rerank", include_in_schema=False)
@router.post("/v1/rerank")
@Operation(Reranking, RUNNING, RerankBody)
async def rerank(request: Request) -> Response:
    """The documents by their relevance to `query`, the best first."""
    return await respond_over_http(request, RERANK)


@router.post("/score", include_in_schema=False)
@router.post("/v1/score")
@Operation(Scores, RUNNING, ScoreBody)
async def score(request: Request) -> Response:
    """A score for each text of `text_2`, against the one of `text_1` or against its own there."""
    return await respond_over_http(request, SCORE)


def _reranker_of(model: LoadedModel) -> Reranker:
    if model.reranker is None:
        raise ApiError(400, "This server has no reranker. Start it with --reranker-model NAME to serve one.", "model")
    return model.reranker
