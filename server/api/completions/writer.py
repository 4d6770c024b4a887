"""The reply of OpenAI's text completions, whole or as chunks."""

from collections import Counter
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType
from msgspec.structs import astuple

from engine.sampling import Logprob
from server.api.completion_writer import CompletionWriter, Envelope
from server.api.completions.body import CompletionBody
from server.api.token_details import PromptLogprobs, finite
from server.inference.generation import Generation
from server.text.choice_text import Detokenizer
from server.text.delta import Delta

_Columns = list[bytes]  # the lists of a `TextLogprobs`, each as JSON without its brackets


class TextLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TextChoice(Struct):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: Literal["stop", "length"] | None
    token_ids: list[int] | UnsetType = UNSET
    # In a stream, only a choice's first chunk has these.
    prompt_token_ids: list[int] | UnsetType = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET


class TextReply(Envelope, tag="text_completion"):
    choices: list[TextChoice]


class _Echo(NamedTuple):
    """A prompt as its choices repeat it. Its logprobs are encoded once, however many choices there are."""

    text: str
    logprobs: _Columns


_NO_ECHO = _Echo("", [])


class _Offsets:
    """Where each token starts in a choice's text."""

    def __init__(self, detokenizer: Detokenizer, start: int) -> None:
        self._detokenizer = detokenizer
        self._next = start

    def of(self, tokens: list[int]) -> list[int]:
        """The offsets of these tokens, which come next."""
        offsets = []
        for token in tokens:
            offsets.append(max(self._next, 0))
            self._next += len(self._detokenizer.push(token))
        return offsets


class TextWriter(CompletionWriter):
    """Writes a generation as a text completion."""

    id_prefix = "cmpl"
    whole_shape = TextReply
    chunk_shape = TextReply

    def __init__(self, generation: Generation, body: CompletionBody) -> None:
        super().__init__(generation, body.stream_options, body)
        self._offsets: dict[int, _Offsets] = {}  # for each choice that has begun
        self._echoes: dict[int, _Echo] = {}  # for each prompt, while some of its choices have not
        self._echoed = Counter[int]()  # for each prompt, how many of its choices have begun

    def is_expensive(self, delta: Delta) -> bool:
        opens_with_prompt = self._generation.request.echo or self._tells_of_prompt
        return super().is_expensive(delta) or (opens_with_prompt and delta.index not in self._offsets)

    def events(self, delta: Delta) -> list[Struct]:
        choice = self._choice(delta)
        is_news = choice.text or delta.logprobs or delta.finish or choice.token_ids or choice.prompt_logprobs
        return [self._chunk(choice)] if is_news else []

    def _choice(self, delta: Delta) -> TextChoice:
        assert delta.finish != "tool_calls"
        request = self._generation.request
        echo = _NO_ECHO
        prompt_details = {}
        if delta.index not in self._offsets:
            position = delta.index // request.n
            prompt_details = self._prompt_details(position)
            if request.echo:
                echo = self._shared_echo(position)
            detokenizer = Detokenizer(self._generation.tokenizer, request.skip_special_tokens, starts_text=False)
            self._offsets[delta.index] = _Offsets(detokenizer, len(echo.text))
        logprobs = None
        if request.logprobs is not None:
            logprobs = self._logprobs(delta.tokens, [*delta.logprobs], self._offsets[delta.index])
            if echo.logprobs:
                logprobs = _joined(echo.logprobs, _columns(logprobs))
        text = echo.text + delta.text
        return TextChoice(delta.index, text, logprobs, delta.finish, self._token_ids(delta), **prompt_details)

    def _shared_echo(self, position: int) -> _Echo:
        """The echo of a prompt, which is made for its first choice and kept until its last has begun."""
        if position not in self._echoes:
            self._echoes[position] = self._echo(position)
        self._echoed[position] += 1
        is_last = self._echoed[position] == self._generation.request.n
        return self._echoes.pop(position) if is_last else self._echoes[position]

    def _echo(self, position: int) -> _Echo:
        generation = self._generation
        prepared = generation.prompts[position]
        given = generation.request.prompts[position]
        detokenizer = Detokenizer(generation.tokenizer, skip_special=False, starts_text=True)
        spelled = "".join(map(detokenizer.push, prepared.tokens)) + detokenizer.flush()
        text = given if isinstance(given, str) and not prepared.is_truncated else spelled
        if generation.request.logprobs is None:
            return _Echo(text, [])
        # What the tokenizer put before the caller's text, such as BOS, takes no room in the echo.
        added_characters = max(spelled.rfind(text), 0)
        offsets = _Offsets(Detokenizer(generation.tokenizer, skip_special=False, starts_text=True), -added_characters)
        logprobs = self._logprobs(prepared.tokens, [None, *(prepared.prompt_logprobs or [])], offsets)
        return _Echo(text, _columns(logprobs))

    def _logprobs(self, tokens: list[int], logprobs: list[Logprob | None], offsets: _Offsets) -> TextLogprobs:
        values = [finite(logprob.value) if logprob else None for logprob in logprobs]
        top = [self._top(token, each) if each else None for token, each in zip(tokens, logprobs, strict=True)]
        return TextLogprobs([self._wording.label(token) for token in tokens], values, top, offsets.of(tokens))

    def _top(self, token: int, logprob: Logprob) -> dict[str, float]:
        """The likeliest tokens and the chosen one. Where two have the same text, the chosen or the likelier counts."""
        top: dict[str, float] = {}
        for other, value in logprob.top[: self._generation.request.logprobs]:
            top.setdefault(self._wording.label(other), finite(value))
        top[self._wording.label(token)] = finite(logprob.value)
        return top


def _columns(logprobs: TextLogprobs) -> _Columns:
    return [msgspec.json.encode(column)[1:-1] for column in astuple(logprobs)]


def _joined(first: _Columns, second: _Columns) -> TextLogprobs:
    """The logprobs of two runs of tokens, one after the other. Its lists stay encoded, as `Raw` JSON."""
    lists: list[Any] = [Raw(b"[%b]" % b",".join(filter(None, pair))) for pair in zip(first, second, strict=True)]
    return TextLogprobs(*lists)
