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
    model: str | None
    pairs: list[tuple[str, str]]
    param: str  # the protocol's name for the documents
    instruction: str | None
    truncate: int | None  # the most tokens to keep of each pair; None refuses one that is too long


class Reranker(ServedEncoder):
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
        """One for each pair, and the count of their tokens."""
        self._check_model(request.model)
        self._link.check_open()
        async with self._queue.place(caller.tenant, background=caller.background):
            pairs = await in_thread(self._tokenize, request)
        inputs, seconds = [pair.tokens for pair in pairs], [pair.second for pair in pairs if pair.second]
        scores = await self._encode_all(inputs, 0, caller, seconds or None)
        return scores[:, 0].tolist(), sum(map(len, inputs))

    def _tokenize(self, request: ScoreRequest) -> list[EncodedPair]:
        most, longest = min(request.truncate or self.max_tokens, self.max_tokens), self._most_characters
        instruction, pairs, total = request.instruction and request.instruction[:longest], list[EncodedPair](), 0
        for query, document in request.pairs:
            param, characters = f"{request.param}[{len(pairs)}]", len(request.instruction or "") + len(query + document)
            if characters > longest and not request.truncate:
                raise self._too_long(param, f"{characters} characters with its query")
            pairs.append(pair := self._pairs.encode(query[:longest], document[:longest], instruction, most))
            if pair.whole > most and not request.truncate:
                raise self._too_long(param, f"{pair.whole} tokens with its query")
            if not 0 < len(pair.tokens) <= most:
                message = "'truncate_prompt_tokens' leaves no room beside the model's special tokens."
                raise ApiError(
                    400, *((message, "truncate_prompt_tokens") if pair.tokens else (f"{param!r} is empty.", param))
                )
            if (total := total + pair.whole) > _MOST_TOKENS:
                raise ApiError(
                    400, f"The pairs hold more than {_MOST_TOKENS} tokens. Send fewer at once.", request.param
                )
            self._check_known(pair.tokens, param)
        return pairs
