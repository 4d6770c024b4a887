"""The one internal request that every protocol is translated to, and the events that answer it."""

from dataclasses import dataclass, field
from typing import Any, Literal

from engine.messages import Logprob


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: dict[str, Any] | None = None  # a JSON schema; None takes no arguments
    strict: bool = False  # a grammar holds the arguments to the schema


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["auto", "required", "none"] = "auto"
    name: str | None = None  # with "required": exactly one call, of this tool
    parallel: bool = True  # whether a reply may hold several calls
    narrowed: bool = False  # the caller has ruled out some of its tools, which the history may still show


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON text, which in a history may be broken


@dataclass(frozen=True)
class Message:
    role: str  # system, user, assistant or tool
    content: str
    name: str = ""  # the speaker's; a tool result's is otherwise found from its call
    reasoning: str = ""  # an assistant's
    tool_calls: tuple[ToolCall, ...] = ()  # an assistant's
    tool_call_id: str = ""  # the call that a tool message answers


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = ToolChoice()
    template_kwargs: dict[str, Any] = field(default_factory=dict)  # such as enable_thinking
    reasoning_effort: str | None = None  # also sets enable_thinking, unless template_kwargs does: "none" turns it off


@dataclass(frozen=True)
class OutputFormat:
    """What the reply's text must match. Any JSON object is the schema {"type": "object"}."""

    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any  # a JSON schema as a dict, a pattern, a list of strings, or a Lark or GBNF grammar
    param: str  # the protocol's name for it, for errors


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
    min_tokens: int = 0
    output_format: OutputFormat | None = None
    suffix: str = ""  # the text that follows the reply to a text prompt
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
    priority: int = 0
    cache_salt: str = ""


Finish = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, slots=True)
class CallDelta:
    """Part of a tool call. Calls never interleave: one is over when another call, or text, follows it."""

    index: int  # counts a choice's calls from 0
    arguments: str  # the next piece of JSON text
    id: str = ""  # the id and the whole name come in a call's first part, and only there
    name: str = ""


@dataclass(slots=True)
class Delta:
    """What one choice gained, in the order reasoning, text, calls. All may lag behind tokens, while still ambiguous."""

    index: int  # the prompt's position times n, plus the choice
    text: str
    tokens: list[int]
    logprobs: list[Logprob]  # one for each token, or none if not asked for
    finish: Finish | None
    reasoning: str = ""
    calls: tuple[CallDelta, ...] = ()  # at most one part of each call, so a folded stream holds whole calls
    stop_string: str | None = None  # the one that ended the choice

    def extend(self, later: "Delta") -> None:
        self.text += later.text
        self.reasoning += later.reasoning
        for part in later.calls:
            self.add_call(part)
        self.tokens += later.tokens
        self.logprobs += later.logprobs
        self.finish = later.finish
        self.stop_string = later.stop_string

    def add_call(self, part: CallDelta) -> None:
        if self.calls and (last := self.calls[-1]).index == part.index:
            self.calls = (*self.calls[:-1], CallDelta(last.index, last.arguments + part.arguments, last.id, last.name))
        else:
            self.calls += (part,)


@dataclass(slots=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0  # part of completion_tokens
