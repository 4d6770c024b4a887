"""What the front end's embedder and its reranker have in common."""

import numpy as np
from numpy.typing import NDArray

from engine.messages import Caller
from engine.models.encoder_spec import EncoderSpec
from server.errors import ApiError
from server.inference.queue_limit import QueueLimit
from server.text.tokenizer import Tokenizer
from server.worker.link import WorkerLink

# Normalizers drop characters, so no length proves that a text cannot fit. Beyond this one, it is not tokenized.
_CHARACTERS_PER_TOKEN = 128


class ServedEncoder:
    """The base of the front end's side of an embedding or reranking model."""

    def __init__(
        self, names: list[str], spec: EncoderSpec, tokenizer: Tokenizer, link: WorkerLink, queue: QueueLimit
    ) -> None:
        self.model_names = names
        self.model_name = names[0]
        self.max_tokens = spec.max_tokens
        self.tokenizer = tokenizer
        self._spec = spec
        self._link = link
        self._queue = queue
        self._most_characters = spec.max_tokens * _CHARACTERS_PER_TOKEN

    def _check_model(self, name: str | None) -> None:
        if name and name not in self.model_names:
            message = (
                f"The {self._spec.role} model {name[:200]!r} does not exist. This server's is {self.model_name!r}."
            )
            raise ApiError(404, message, "model", "model_not_found")

    def _check_known(self, ids: list[int], param: str) -> None:
        """Refuses a token that the tokenizer has but the model's weights lack."""
        if max(ids, default=0) >= self._spec.vocab_size:
            raise ApiError(400, f"The input spells a token that the {self._spec.role} model has no weights for.", param)

    async def _encode_all(
        self, inputs: list[list[int]], unpooled: int, caller: Caller, seconds: list[int] | None = None
    ) -> NDArray[np.float32]:
        """Has the worker encode the inputs, and returns a row for each."""
        data = await self._link.embed(inputs, unpooled, caller, self._spec.role, seconds)
        vectors = np.frombuffer(data, np.float32).reshape(len(inputs), -1)
        if not np.isfinite(vectors).all():
            raise ApiError(500, f"The {self._spec.role} model's output is not finite numbers.")
        return vectors

    def _too_long(self, param: str, size: str) -> ApiError:
        message = (
            f"This model's maximum context length is {self.max_tokens} tokens. However, {param!r} has {size}. "
            "Please shorten it, or set 'truncate_prompt_tokens' to -1."
        )
        return ApiError(400, message, param, "context_length_exceeded")
