"""Checks and tokenizes pairs of a query and a document, and has the worker score them."""

from dataclasses import dataclass

from engine.messages import Caller
from engine.models.encoder_spec import EncoderSpec
from server.background import in_thread
from server.errors import ApiError
from server.inference.queue_limit import QueueLimit
from server.inference.served_encoder import ServedEncoder
from server.text.pairs import EncodedPair, PairFormat
from server.text.tokenizer import Tokenizer
from server.worker.link import WorkerLink

_MOST_TOKENS = 1 << 22  # in one request: each pair repeats its query, so a small body can ask for far more


@dataclass(frozen=True, kw_only=True)
class ScoreRequest:
    """A request to score pairs of a query and a document, whichever protocol brought it."""

    model: str | None
    pairs: list[tuple[str, str]]
    param: str  # the protocol's name for the documents
    instruction: str | None
    truncate: int | None  # the most tokens to keep of each pair; None refuses one that is too long


class Reranker(ServedEncoder):
    """The front end's side of the reranking model."""

    def __init__(
        self,
        names: list[str],
        spec: EncoderSpec,
        pairs: PairFormat,
        tokenizer: Tokenizer,
        link: WorkerLink,
        queue: QueueLimit,
    ) -> None:
        super().__init__(names, spec, tokenizer, link, queue)
        self._pairs = pairs

    async def score(self, request: ScoreRequest, caller: Caller) -> tuple[list[float], int]:
        """Returns a score for each pair, and the count of their tokens."""
        self._check_model(request.model)
        self._link.check_open()
        async with self._queue.place(caller.tenant, background=caller.background):
            pairs = await in_thread(self._tokenize, request)
        inputs = [pair.tokens for pair in pairs]
        seconds = [pair.second for pair in pairs if pair.second]
        scores = await self._encode_all(inputs, 0, caller, seconds or None)
        return scores[:, 0].tolist(), sum(map(len, inputs))

    def _tokenize(self, request: ScoreRequest) -> list[EncodedPair]:
        most_tokens = min(request.truncate or self.max_tokens, self.max_tokens)
        longest = self._most_characters
        instruction = request.instruction and request.instruction[:longest]
        pairs = []
        total_tokens = 0
        for place, (query, document) in enumerate(request.pairs):
            param = f"{request.param}[{place}]"
            characters = len(request.instruction or "") + len(query) + len(document)
            if characters > longest and not request.truncate:
                raise self._too_long(param, f"{characters} characters with its query")
            pair = self._pairs.encode(query[:longest], document[:longest], instruction, most_tokens)
            if pair.whole > most_tokens and not request.truncate:
                raise self._too_long(param, f"{pair.whole} tokens with its query")
            if not pair.tokens:
                raise ApiError(400, f"{param!r} is empty.", param)
            if len(pair.tokens) > most_tokens:
                message = "'truncate_prompt_tokens' leaves no room beside the model's special tokens."
                raise ApiError(400, message, "truncate_prompt_tokens")
            total_tokens += pair.whole
            if total_tokens > _MOST_TOKENS:
                message = f"The pairs hold more than {_MOST_TOKENS} tokens. Send fewer at once."
                raise ApiError(400, message, request.param)
            self._check_known(pair.tokens, param)
            pairs.append(pair)
        return pairs
