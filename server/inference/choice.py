"""One choice of a request: turns its tokens into deltas."""

from dataclasses import dataclass

from engine.messages import Image, Output
from engine.sampling import Logprob, Sampling
from server.inference.request import Usage
from server.text.choice_text import Detokenizer, StopStrings
from server.text.delta import Delta, Finish
from server.text.enforcement import Enforcement
from server.text.parsing.delta_builder import DeltaBuilder
from server.text.parsing.parser import Syntax


@dataclass
class PreparedPrompt:
    """One prompt, ready for the worker."""

    tokens: list[int]
    sampling: Sampling
    syntax: Syntax | None = None  # None where a reply is all text
    custom_tools: frozenset[str] = frozenset()
    is_truncated: bool = False
    adapter: int = -1
    images: tuple[Image, ...] = ()
    enforcement: Enforcement | None = None
    prompt_logprobs: list[Logprob] | None = None  # for tokens[1:]; there by the time of the prompt's first delta

    @property
    def checks(self) -> Enforcement | None:
        """Where a finished reply still has to be checked."""
        return self.enforcement if self.enforcement and self.enforcement.leaves_checks else None


class Choice:
    def __init__(self, index: int, prompt: PreparedPrompt, detokenizer: Detokenizer, stops: StopStrings) -> None:
        self.prompt = prompt
        self._index = index
        self._detokenizer = detokenizer
        self._stops = stops
        self._length = self.reasoning_tokens = 0
        self._builder = DeltaBuilder(index, prompt.custom_tools)
        self._parser = prompt.syntax and prompt.syntax.parser(self._builder)

    def advance(self, output: Output, usage: Usage) -> list[Delta]:
        """Goes token by token, so that the reply and its counts are the same however the tokens were grouped."""
        stops, parser, builder, sampling = self._stops, self._parser, self._builder, self.prompt.sampling
        text, count, thought = "", 0, 0
        for token in output.tokens:
            count += 1
            if token not in sampling.stop_token_ids:
                piece = stops.push(self._detokenizer.push(token), self._length + count > sampling.min_tokens)
                if parser:
                    was_thinking = builder.thinking
                    parser.push(piece)
                    thought += was_thinking or builder.thinking
                else:
                    text += piece
            if stops.matched:
                break
        self._length += count
        self.reasoning_tokens += thought
        usage.completion_tokens += count
        usage.reasoning_tokens += thought
        if output.finish and not stops.matched:
            text += stops.push(self._detokenizer.flush()) + stops.flush()
        finish: Finish | None = "stop" if stops.matched else output.finish
        tokens, logprobs = output.tokens[:count], (output.logprobs or [])[:count]
        if not parser:
            return [Delta(self._index, text, tokens, logprobs, finish, stop_string=stops.matched)]
        if finish:
            parser.push(text)
            parser.end(cut=finish == "length" or bool(stops.matched and builder.in_call))
            builder.end()
            if finish == "stop" and builder.calls and not builder.in_call:
                finish = "tool_calls"
        deltas = builder.drain()
        last = deltas[-1]
        last.tokens, last.logprobs, last.finish, last.stop_string = tokens, logprobs, finish, stops.matched
        return deltas
