"""The fields that OpenAI's protocols for generation share."""

from typing import Annotated, Any, ClassVar

from pydantic import Field, StrictInt, model_validator

from server.api.fields import CallerFields, Fields, SamplingFields, shorthand
from server.api.output_format import ResponseFormat, StructuredOutputs, output_format
from server.errors import unsupported
from server.inference.request import GenerationRequest

MAX_TOP_LOGPROBS = 20

TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]
_Stop = Annotated[str, Field(max_length=1000)]
Stops = Annotated[list[_Stop], Field(max_length=64, fail_fast=True)]


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = Field(
        default=False, description="With include_usage, puts the usage so far in every chunk."
    )


class GenerationBody(SamplingFields, CallerFields):
    # Known fields that would change the answer, each with the values at which it does not. Empty values never do.
    unsupported_fields: ClassVar[dict[str, tuple[Any, ...]]] = {
        "guided_json": (),
        "guided_regex": (),
        "guided_choice": (),
        "guided_grammar": (),
        "bad_words": (),
        "allowed_token_ids": (),
        "use_beam_search": (),
        "truncate_prompt_tokens": (),
        "prompt_logprobs": (),
    }

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    n: int = Field(1, ge=1)
    seed: int | None = Field(None, description="-1 is the same as none.")
    stop: Annotated[Stops, shorthand(lambda stop: [stop], _Stop | Stops)] = Field([])
    stop_token_ids: TokenIds = Field(default_factory=list)
    min_tokens: int = Field(0, ge=0, description="No stop token or stop string ends a reply within this many tokens.")
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field(default_factory=dict, fail_fast=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, data: dict[str, Any]) -> dict[str, Any]:
        for name, harmless in cls.unsupported_fields.items():
            if data.get(name) and data[name] not in harmless:
                raise unsupported(name)
        if data.get("best_of") not in (None, 1, data.get("n")):
            raise unsupported("best_of", "A 'best_of' other than 'n'")
        return data

    def _request(self, **specific: Any) -> GenerationRequest:
        return GenerationRequest(
            model=self.model,
            sampling=self.given_rules(),
            min_tokens=self.min_tokens,
            output_format=output_format(self.response_format, self.structured_outputs),
            n=self.n,
            seed=None if self.seed == -1 else self.seed,
            logit_bias=self.logit_bias,
            stop=tuple(filter(None, self.stop)),
            stop_token_ids=frozenset(self.stop_token_ids),
            include_stop=self.include_stop_str_in_output,
            ignore_eos=self.ignore_eos,
            skip_special_tokens=self.skip_special_tokens,
            priority=self.priority,
            cache_salt=self.cache_salt,
            **specific,
        )
