"""The request of OpenAI's text completions."""

from typing import Annotated, Any, ClassVar

from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from server.api.generation_body import MAX_TOP_LOGPROBS, GenerationBody, TokenIds
from server.inference.request import GenerationRequest

_Prompts = str | TokenIds | Annotated[list[str | TokenIds], Field(fail_fast=True)]


def _with_one_error(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(value)
    except ValidationError:
        raise ValueError("Input should be a string, an array of token ids, or an array of those") from None


class CompletionBody(GenerationBody):
    unsupported_fields: ClassVar[dict[str, tuple[Any, ...]]] = GenerationBody.unsupported_fields | {
        "prompt_embeds": (),
    }

    prompt: Annotated[_Prompts, WrapValidator(_with_one_error)]
    suffix: str = Field("", description="The text after the completion, for a model with fill-in-the-middle tokens.")
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    add_special_tokens: bool = Field(True, description="Lets the tokenizer put BOS before a text prompt.")

    def to_request(self) -> GenerationRequest:
        batched = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return self._request(
            prompts=self.prompt if batched else [self.prompt],
            prompt_param="prompt",
            max_tokens=self.max_tokens,
            default_max_tokens=16,
            add_special_tokens=self.add_special_tokens,
            logprobs=self.logprobs,
            prompt_logprobs=self.logprobs if self.echo else None,
            echo=self.echo,
            suffix=self.suffix,
        )
