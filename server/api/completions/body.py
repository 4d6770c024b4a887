"""The request of OpenAI's text completions."""

from typing import Annotated, Any, ClassVar

from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from server.api.generation_body import GenerationBody
from server.api.other_servers import TokenIds
from server.api.token_details import MAX_TOP_LOGPROBS, DetailFields
from server.inference.request import GenerationRequest

_Prompts = str | TokenIds | Annotated[list[str | TokenIds], Field(fail_fast=True)]


def _with_one_error(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """Validates a prompt, with one error that names its shapes in place of an error for each."""
    try:
        return validate(value)
    except ValidationError:
        raise ValueError("Input should be a string, an array of token ids, or an array of those") from None


class CompletionBody(GenerationBody, DetailFields):
    """A request for a text completion."""

    unsupported_fields: ClassVar[dict[str, tuple[Any, ...]]] = GenerationBody.unsupported_fields | {"system": ()}

    prompt: Annotated[_Prompts, WrapValidator(_with_one_error)]
    suffix: str = Field("", description="The text after the completion, for a model with fill-in-the-middle tokens.")
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    add_special_tokens: bool = Field(True, description="Lets the tokenizer put BOS before a text prompt.")

    def to_request(self) -> GenerationRequest:
        is_several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        logprobs = self.logprobs
        if logprobs is None and self.n_probs:
            logprobs = self.n_probs
        prompt_logprobs = self.prompt_logprobs
        if self.echo and logprobs is not None:  # an echoed prompt has its logprobs too
            prompt_logprobs = max(logprobs, prompt_logprobs or 0)
        return self._request(
            prompts=self.prompt if is_several else [self.prompt],
            prompt_param="prompt",
            default_max_tokens=16,
            add_special_tokens=self.add_special_tokens,
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
            prompt_ranks=self.prompt_logprobs is not None,
            echo=self.echo,
            suffix=self.suffix,
        )
