"""Checks and tokenizes inputs for the embedding model, and has the worker turn them into vectors."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
from numpy.typing import NDArray

from engine.messages import Caller
from engine.models.encoder_spec import EncoderSpec, Normalize
from server.background import in_thread
from server.errors import ApiError
from server.inference.queue_limit import QueueLimit
from server.inference.served_encoder import ServedEncoder
from server.text.tokenizer import Tokenizer
from server.worker.link import WorkerLink

_FOREIGN_IDS = (
    "Token ids must come from this model's own tokenizer, so it is best to send text. "
    "LangChain's OpenAIEmbeddings does that with check_embedding_ctx_length=False."
)


class EmbeddingText(msgspec.Struct, frozen=True):
    """How the model wants its inputs prepared, and its vectors cut."""

    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    include_prompt: bool = True  # in the pooling
    do_lower_case: bool = False
    truncate_dim: int | None = None


@dataclass(frozen=True, kw_only=True)
class EmbeddingRequest:
    """A request for vectors, whichever protocol brought it."""

    model: str | None
    inputs: Sequence[str | list[int]]
    dimensions: int | None
    prompt_name: str | None
    own_token_ids: bool = False  # the caller says that any ids are from this model's tokenizer
    truncate: int | None  # the most tokens to keep of each input; None refuses one that is too long


class Embedder(ServedEncoder):
    """The front end's side of the embedding model."""

    def __init__(
        self,
        names: list[str],
        spec: EncoderSpec,
        text: EmbeddingText,
        tokenizer: Tokenizer,
        link: WorkerLink,
        queue: QueueLimit,
    ) -> None:
        super().__init__(names, spec, tokenizer, link, queue)
        self._text = text
        # The special tokens that the tokenizer puts before and after any text.
        sample = tokenizer.backend.encode("a")
        own = [place for place, special in enumerate(sample.special_tokens_mask) if not special]
        self._opening: list[int] = sample.ids[: own[0]]
        self._closing: list[int] = sample.ids[own[-1] + 1 :]

    async def embed(self, request: EmbeddingRequest, caller: Caller) -> tuple[NDArray[np.float32], int]:
        """Returns a vector for each input, and the count of their tokens."""
        self._check(request)
        async with self._queue.place(caller.tenant, background=caller.background):
            inputs, unpooled = await in_thread(self._tokenize, request)
        vectors = await self._encode_all(inputs, unpooled, caller)
        vectors = vectors[:, : request.dimensions or self._text.truncate_dim]
        if request.dimensions and self._spec.head[-1:] == (Normalize(),):
            vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors, sum(map(len, inputs))

    def _check(self, request: EmbeddingRequest) -> None:
        self._check_model(request.model)
        most = self._spec.dimensions
        if request.dimensions and request.dimensions > most:
            raise ApiError(400, f"'dimensions' is {request.dimensions}, but this model has only {most}.", "dimensions")
        if request.prompt_name not in (None, *self._text.prompts):
            names = ", ".join(map(repr, self._text.prompts)) or "none"
            raise ApiError(400, f"'prompt_name' is not one of this model's prompts, which are: {names}.", "prompt_name")
        is_unmarked = not (self._opening or self._closing)
        if is_unmarked and not isinstance(request.inputs[0], str) and not request.own_token_ids:
            message = (
                "This model has no special tokens by which to tell its own token ids from another tokenizer's, "
                f"which would give meaningless vectors. {_FOREIGN_IDS} If these are its own, set 'own_token_ids' to "
                "true."
            )
            raise ApiError(400, message, "input")
        self._link.check_open()

    def _tokenize(self, request: EmbeddingRequest) -> tuple[list[list[int]], int]:
        """The inputs' ids, and how many at the start of each are a prompt that the pooling leaves out."""
        prompt = ""
        if isinstance(request.inputs[0], str):
            name = request.prompt_name or self._text.default_prompt_name or ""
            prompt = self._text.prompts.get(name) or ""
        elif request.prompt_name is not None:
            raise ApiError(400, "'prompt_name' applies to text, and not to token ids.", "prompt_name")
        unpooled = 0
        if prompt and not self._text.include_prompt:
            unpooled = len(self._opening + self._encode(prompt))
        room = min(request.truncate or self.max_tokens, self.max_tokens) - len(self._opening + self._closing)
        if request.truncate and room < 1:
            message = "'truncate_prompt_tokens' leaves no room beside the model's special tokens."
            raise ApiError(400, message, "truncate_prompt_tokens")
        inputs = []
        for place, given in enumerate(request.inputs):
            param = f"input[{place}]"
            if not given:
                raise ApiError(400, f"{param!r} is empty.", param)
            if not isinstance(given, str):
                own = self._unwrap(given, param)
            elif len(given) <= self._most_characters or request.truncate:
                own = self._encode(prompt + given[: self._most_characters])
            else:
                raise self._too_long(param, f"{len(given)} characters")
            if len(own) > room and not request.truncate:
                raise self._too_long(param, f"{len(self._opening + own + self._closing)} tokens")
            inputs.append(self._opening + own[:room] + self._closing)
            if len(inputs[-1]) <= unpooled:
                raise ApiError(400, f"{param!r} has no tokens to embed.", param)
        return inputs, unpooled

    def _encode(self, text: str) -> list[int]:
        ids = self.tokenizer.encode(text.lower() if self._text.do_lower_case else text, add_special_tokens=False)
        self._check_known(ids, "input")
        return ids

    def _unwrap(self, ids: list[int], param: str) -> list[int]:
        """Checks a caller's token ids, and strips the model's special tokens from them.

        Another tokenizer's ids would give meaningless vectors, and the lack of those tokens gives them away.
        """
        if not 0 <= min(ids) <= max(ids) < self._spec.vocab_size:
            wrong = min(ids) if min(ids) < 0 else max(ids)
            message = (
                f"{param!r} holds the token id {wrong}, but this model's run from 0 to {self._spec.vocab_size - 1}."
            )
            raise ApiError(400, f"{message} {_FOREIGN_IDS}", param)
        own = ids[len(self._opening) : len(ids) - len(self._closing)]
        if self._opening + own + self._closing != ids:
            shape = ", ".join(map(str, [*self._opening, "...", *self._closing]))
            raise ApiError(400, f"{param!r} lacks this model's special tokens, as in [{shape}]. {_FOREIGN_IDS}", param)
        return own
