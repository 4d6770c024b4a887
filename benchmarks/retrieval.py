"""Embedding and reranking texts of mixed length: Octavo over HTTP, and sentence-transformers in this process, in turns.

python -m benchmarks.retrieval [--embedding-model NAME] [--reranker-model NAME]
"""

import argparse
import random
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from sentence_transformers import CrossEncoder, SentenceTransformer

from benchmarks.contenders import HttpServer

_TEXTS = 128
_ROUNDS = 3
_QUERY = "why does the tide come in twice a day"
_WORDS = (Path(__file__).parent / "prose.txt").read_text().split()
_REST_SECONDS = 0.3  # for the other side's threads to stop spinning
TextsFunction = Callable[[list[str]], Any]


def mixed_texts(rng: random.Random) -> list[str]:
    """Random passages of 4 to 180 words, with as many between 4 and 8 as between 90 and 180."""
    lengths = [int(4 * 45 ** rng.random()) for _ in range(_TEXTS)]
    texts = []
    for length in lengths:
        start = rng.randrange(len(_WORDS) - length)
        texts.append(" ".join(_WORDS[start : start + length]))
    return texts


def rate(call: TextsFunction, texts: list[str], size: int) -> float:
    """Texts a second, when `call` is given `size` of them at a time."""
    time.sleep(_REST_SECONDS)
    started = time.perf_counter()
    for first in range(0, len(texts), size):
        call(texts[first : first + size])
    return len(texts) / (time.perf_counter() - started)


def compare(work: str, ours: TextsFunction, theirs: TextsFunction) -> None:
    rng = random.Random(0)
    for size in (1, 32, _TEXTS):
        rounds = []
        for _ in range(1 + _ROUNDS):
            texts = mixed_texts(rng)
            rounds.append((rate(ours, texts, size), rate(theirs, texts, size)))
        del rounds[0]  # which warmed up
        own, peer = map(statistics.median, zip(*rounds, strict=True))
        ratio = statistics.median(one / other for one, other in rounds)
        print(f"{work:10}{size:4} in a call: {own:6.1f} against {peer:6.1f} texts/s, {ratio:.2f} times", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--embedding-model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--reranker-model", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    args = parser.parse_args()
    embedder = SentenceTransformer(args.embedding_model, device="cpu")
    reranker = CrossEncoder(args.reranker_model, device="cpu")
    command = [sys.executable, "-m", "server", "serve", args.embedding_model, "--reranker-model", args.reranker_model]
    server = HttpServer("Octavo", command)
    server.start(warm=False)
    try:
        cut = {"truncate_prompt_tokens": -1}
        compare(
            "embedding",
            lambda texts: server.post("/v1/embeddings", {"input": texts, "encoding_format": "base64"} | cut),
            embedder.encode,
        )
        compare(
            "reranking",
            lambda texts: server.post("/v1/rerank", {"query": _QUERY, "documents": texts} | cut),
            partial(reranker.rank, _QUERY),
        )
    finally:
        server.stop()


if __name__ == "__main__":
    main()
