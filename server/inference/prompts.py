"""Turns a request's prompt into tokens, and refuses one that is far too long before it has been tokenized."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import structlog

from server.errors import ApiError, unsupported
from server.inference.images.placing import with_image_tokens
from server.inference.images.reader import Picture
from server.inference.request import GenerationRequest, Prompt
from server.text.chat_template import ChatTemplate
from server.text.conversation import Conversation
from server.text.infill import find_infill
from server.text.reply_plan import ReplyPlan
from server.text.tokenizer import Tokenizer


class TokenizedPrompt(NamedTuple):
    """A prompt's tokens, with what was learnt in making them."""

    tokens: list[int]
    plan: ReplyPlan | None  # a conversation's
    is_truncated: bool
    pictures: tuple[Picture, ...] = ()  # in the order of their tokens


class PromptReader:
    """Renders, tokenizes and truncates prompts for one model."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate | None,
        variables: dict[str, Any],
        model_name: str,
        max_model_len: int,
    ) -> None:
        """`variables` are the template's, where a request does not set them."""
        self._tokenizer = tokenizer
        self._template = template
        self._variables = variables
        self._model_name = model_name
        self._max_model_len = max_model_len
        self.infill = find_infill(tokenizer)

    def read(self, prompt: Prompt, request: GenerationRequest, pictures: Mapping[int, Picture]) -> TokenizedPrompt:
        """Turns one prompt of a request into tokens. `pictures` are its images, by the numbers of their marks."""
        if request.suffix:
            if not self.infill:
                raise unsupported(
                    "suffix", f"With {self._model_name}, which has no fill-in-the-middle tokens, 'suffix'"
                )
            if not isinstance(prompt, str) or request.echo:
                raise unsupported("suffix", "With 'echo' or a prompt of token ids, 'suffix'")
            prompt = self.infill.prompt(prompt, request.suffix)
        if isinstance(prompt, list):
            return self._truncated(prompt, None, request)
        if isinstance(prompt, str):
            tokens = self._tokenizer.encode(self._bounded(prompt, request), request.add_special_tokens)
            return self._truncated(tokens, None, request)
        return self._read_conversation(prompt, request, pictures)

    def _read_conversation(
        self, prompt: Conversation, request: GenerationRequest, pictures: Mapping[int, Picture]
    ) -> TokenizedPrompt:
        if self._template is None:
            raise ApiError(
                400,
                f"{self._model_name} has no chat template. Start the server with --chat-template FILE to supply one, "
                "or use /v1/completions.",
                request.prompt_param,
            )
        if not request.truncation:
            # A template may drop the model's own earlier thinking, so only the other messages surely count.
            characters = sum(len(each.content) for each in prompt.messages if each.role != "assistant")
            self._check_could_fit(self._tokenizer.fewest_tokens(characters), request)
        _log_passed_over(prompt)
        plan = ReplyPlan(self._template, self._with_variables(prompt), request.output_format)
        rendered, shown = with_image_tokens(plan.rendered, pictures, request.prompt_param)
        tokens = self._template.encode(self._bounded(rendered, request))
        if request.add_special_tokens and tokens[:1] != self._tokenizer.start_ids:
            tokens = self._tokenizer.start_ids + tokens
        read = self._truncated(tokens, plan, request)
        if shown and read.is_truncated:
            raise unsupported("truncate_prompt_tokens", "Truncating a prompt that holds images")
        return read._replace(pictures=tuple(shown))

    def too_long(self, count: str, request: GenerationRequest) -> ApiError:
        """The error for a prompt of `count` tokens that leaves no room for a reply."""
        message = (
            f"This model's maximum context length is {self._max_model_len} tokens. However, your prompt has {count} "
            "tokens, which leaves no room for a reply. Please shorten it."
        )
        return ApiError(400, message, request.prompt_param, "context_length_exceeded")

    def _with_variables(self, conversation: Conversation) -> Conversation:
        """The conversation with the operator's template variables, except those that its own effort decides."""
        by_effort = ("enable_thinking", "reasoning_effort") if conversation.reasoning_effort else ()
        defaults = {name: value for name, value in self._variables.items() if name not in by_effort}
        return replace(conversation, template_kwargs=defaults | conversation.template_kwargs)

    def _bounded(self, text: str, request: GenerationRequest) -> str:
        """The text without what truncation is sure to drop, which leaves at least one token too many.

        Without truncation, a text that cannot fit is refused.
        """
        if request.truncation:
            most = self._tokenizer.most_characters(self._kept(request) + 2)
            return text[:most] if request.truncation.keeps_start else text[-most:]
        self._check_could_fit(self._tokenizer.fewest_tokens_in(text, self._max_model_len), request)
        return text

    def _kept(self, request: GenerationRequest) -> int:
        """How many tokens truncation keeps."""
        assert request.truncation
        room = max(1, self._max_model_len - (request.max_tokens or request.default_max_tokens or 1))
        return min(request.truncation.tokens or room, self._max_model_len)

    def _truncated(self, tokens: list[int], plan: ReplyPlan | None, request: GenerationRequest) -> TokenizedPrompt:
        """The prompt cut to what the request keeps of it. One that loses its start keeps its BOS."""
        if not request.truncation or len(tokens) <= (kept := self._kept(request)):
            return TokenizedPrompt(tokens, plan, is_truncated=False)
        if request.truncation.keeps_start:
            return TokenizedPrompt(tokens[:kept], plan, is_truncated=True)
        start = self._tokenizer.start_ids if kept > 1 and tokens[:1] == self._tokenizer.start_ids else []
        return TokenizedPrompt(start + tokens[len(start) - kept :], plan, is_truncated=True)

    def _check_could_fit(self, fewest: int, request: GenerationRequest) -> None:
        if fewest > self._max_model_len:
            raise self.too_long(f"at least {fewest}", request)


def _log_passed_over(conversation: Conversation) -> None:
    if kinds := conversation.passed_over:
        message = f"The model is not shown these parts of a request: {', '.join(kinds)}."
        structlog.get_logger().info("passed_over", message=message, kinds=list(kinds))
