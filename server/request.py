"""The one internal request that every protocol is translated to, and the events that answer it."""

from dataclasses import dataclass, field

from engine.messages import FinishReason, Logprob


@dataclass(frozen=True)
class Message:
    role: str  # system, user, assistant or tool
    content: str
    extras: dict[str, str] = field(default_factory=dict)  # what else a template may read, such as `name`


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    add_generation_prompt: bool = True
    continue_final_message: bool = False


Prompt = str | list[int] | Conversation


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    """Each value is within its range. What depends on the model or on a setting has not been checked yet."""

    model: str | None
    prompts: list[Prompt]
    prompt_param: str  # the protocol's name for the prompts, for errors
    sampling: dict[str, float]  # those of `model_defaults.API_DEFAULTS` that the caller gave
    max_tokens: int | None
    default_max_tokens: int | None = None  # the protocol's own; None fills the context
    n: int = 1
    seed: int | None = None
    logit_bias: dict[int, float] = field(default_factory=dict)
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    include_stop: bool = False
    ignore_eos: bool = False
    add_special_tokens: bool = True  # to text prompts
    skip_special_tokens: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    echo: bool = False  # the reply starts with the prompt


@dataclass(slots=True)
class Delta:
    """What one choice gained. Text may lag behind tokens, while a character or a stop string is incomplete."""

    index: int  # the prompt's position times n, plus the choice
    text: str
    tokens: list[int]
    logprobs: list[Logprob]  # one for each token, or none if not asked for
    finish: FinishReason | None

    def extend(self, later: "Delta") -> None:
        self.text += later.text
        self.tokens += later.tokens
        self.logprobs += later.logprobs
        self.finish = later.finish


@dataclass(slots=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int = 0
    completion_tokens: int = 0
