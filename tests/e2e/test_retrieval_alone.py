"""An embedding model and a cross-encoder with no model that generates, against sentence-transformers."""

import os
import signal

import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.e2e.live import EMBEDDING_MODEL, RERANKER_MODEL, LiveServer

QUERY = "How many people live in Berlin?"
DOCUMENTS = ["Berlin is known for its museums.", "", "Berlin has 3,520,031 registered inhabitants.", "Tides. " * 140]


@pytest.fixture(scope="module")
def live():
    with LiveServer(EMBEDDING_MODEL, ["--reranker-model", RERANKER_MODEL]) as server:
        yield server


@pytest.fixture(scope="module")
def oracle():
    return CrossEncoder(RERANKER_MODEL, device="cpu")


def error(live, path, status=400, **body):
    response = live.http.post(path, json=body)
    assert response.status_code == status, response.text
    return response.json()["error"]


def test_rerank_gives_the_order_and_the_scores_of_sentence_transformers(live, oracle):
    expected = oracle.rank(QUERY, DOCUMENTS, return_documents=True)
    reply = live.post("/v1/rerank", model=RERANKER_MODEL, query=QUERY, documents=DOCUMENTS)
    assert [(each["index"], each["document"]["text"]) for each in reply["results"]] == [
        (e["corpus_id"], e["text"]) for e in expected
    ]
    np.testing.assert_allclose(
        [e["relevance_score"] for e in reply["results"]], [e["score"] for e in expected], atol=1e-4
    )
    assert reply["usage"]["total_tokens"] == sum(
        len(oracle.tokenizer([QUERY], [each]).input_ids[0]) for each in DOCUMENTS
    )

    objects = [{"text": each} for each in DOCUMENTS]
    [best] = live.post("/v2/rerank", query=QUERY, documents=objects, top_n=1, return_documents=False)["results"]
    assert best == {"index": 2, "relevance_score": reply["results"][0]["relevance_score"]}


def test_score_takes_one_query_or_one_for_each_document(live, oracle):
    def scores(**body):
        return [each["score"] for each in live.post("/v1/score", **body)["data"]]

    pairs = [(QUERY, DOCUMENTS[0]), ("Museums?", DOCUMENTS[2])]
    np.testing.assert_allclose(
        scores(text_1=[QUERY, "Museums?"], text_2=DOCUMENTS[::2]), oracle.predict(pairs), atol=1e-4
    )
    assert scores(queries=QUERY, documents=DOCUMENTS)[2:3] == scores(text_1=QUERY, text_2=DOCUMENTS[2])
    assert error(live, "/v1/score", text_1=["a", "b"], text_2=DOCUMENTS)["param"] == "text_1"


def test_a_pair_that_is_too_long_is_refused_unless_truncation_is_asked_for(live, oracle):
    documents = ["short", long := "The moon pulls at the sea. " * 90]
    refused = error(live, "/v1/rerank", query=QUERY, documents=documents)
    assert (refused["param"], refused["code"]) == ("documents[1]", "context_length_exceeded")
    [cut] = live.post("/v1/score", text_1=QUERY, text_2=long, truncate_prompt_tokens=-1)["data"]
    assert cut["score"] == pytest.approx(oracle.predict((QUERY, long)), abs=1e-4)
    assert "no room" in error(live, "/v1/score", text_1=QUERY, text_2=long, truncate_prompt_tokens=3)["message"]


def test_each_model_has_its_own_card_and_its_own_tokens_and_none_generates(live, oracle):
    assert {card.id: card.max_model_len for card in live.openai.models.list()} == {
        EMBEDDING_MODEL: 256,
        RERANKER_MODEL: 512,
    }
    text = "The moon pulls at the sea. " * 900
    for name, most in [(None, 256), (RERANKER_MODEL, 512)]:
        reply = live.post("/tokenize", model=name, prompt=text)
        assert (reply["tokens"], reply["max_model_len"]) == (oracle.tokenizer.encode(text), most)
    assert "generates no text" in error(live, "/v1/completions", prompt="a")["message"]
    assert (
        error(live, "/v1/rerank", 404, model=EMBEDDING_MODEL, query="a", documents=["b"])["code"] == "model_not_found"
    )
    for path in ("/health", "/metrics", "/v1/cache/stats", "/v1/overview", "/v1/overview/blocks", "/tokenizer_info"):
        assert live.http.get(path).status_code == 200
    assert live.post("/v1/cache/reset") == {"dropped_blocks": 0}


def test_the_worker_is_replaced_like_any_other(live):
    os.kill(live.worker_pid, signal.SIGKILL)
    [vector] = live.openai.embeddings.create(model=EMBEDDING_MODEL, input=QUERY).data
    np.testing.assert_allclose(
        vector.embedding, SentenceTransformer(EMBEDDING_MODEL, device="cpu").encode(QUERY), atol=1e-5
    )
    assert live.wait_for("worker_restarted")


def test_a_server_without_a_reranker_says_how_to_get_one(server):
    assert "--reranker-model" in error(server, "/v1/rerank", query="a", documents=["b"])["message"]
