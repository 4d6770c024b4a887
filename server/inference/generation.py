"""One request in flight: turns the worker's outputs into the stream of deltas that every protocol reads."""

import asyncio
from dataclasses import dataclass

from engine.messages import Caller, Output
from engine.sampling import Logprob, Sampling
from server.errors import ApiError
from server.inference.metrics import Meter
from server.inference.request import GenerationRequest, Usage
from server.text.choice_text import Detokenizer, StopStrings
from server.text.conversation import Conversation
from server.text.delta import Delta, Finish
from server.text.parsing.delta_builder import DeltaBuilder
from server.text.parsing.parser import Syntax
from server.text.tokenizer import Tokenizer
from server.worker.link import WorkerLink

_BACKLOG_TOKENS = 1024  # unread, beyond which a generation leaves the worker until its reader has caught up


@dataclass
class Job:
    """One prompt, ready for the worker."""

    tokens: list[int]
    sampling: Sampling
    syntax: Syntax | None = None  # None where a reply is all text
    prompt_logprobs: list[Logprob] | None = None  # for tokens[1:]; there by the time of the prompt's first delta


class _Choice:
    def __init__(self, index: int, job: Job, detokenizer: Detokenizer, stops: StopStrings) -> None:
        self.job = job
        self._index = index
        self._detokenizer = detokenizer
        self._stops = stops
        self._length = 0
        self._builder = DeltaBuilder(index)
        self._parser = job.syntax and job.syntax.parser(self._builder)

    def advance(self, output: Output, usage: Usage) -> list[Delta]:
        """Goes token by token, so that the reply and its counts are the same however the tokens were grouped."""
        stops, parser, builder, sampling = self._stops, self._parser, self._builder, self.job.sampling
        text, count = "", 0
        for token in output.tokens:
            count += 1
            if token not in sampling.stop_token_ids:
                piece = stops.push(self._detokenizer.push(token), self._length + count > sampling.min_tokens)
                if parser:
                    was_thinking = builder.thinking
                    parser.push(piece)
                    usage.reasoning_tokens += was_thinking or builder.thinking
                else:
                    text += piece
            if stops.matched:
                break
        self._length += count
        usage.completion_tokens += count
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


class Generation:
    def __init__(
        self,
        request: GenerationRequest,
        model_name: str,
        jobs: list[Job],
        tokenizer: Tokenizer,
        link: WorkerLink,
        caller: Caller,
        meter: Meter,
    ) -> None:
        self.request, self.model_name = request, model_name
        self.jobs = jobs
        self.tokenizer = tokenizer
        self.usage = Usage(prompt_tokens=sum(len(job.tokens) for job in jobs))
        self._link, self._caller, self._meter = link, caller, meter
        self._open: dict[int, dict[int, _Choice]] = {}  # by the worker's request id, then by choice
        self._unread: list[Delta] = []
        self._backlog = 0
        self._reader_waits = self._paused = False
        self._error: ApiError | None = None
        self._changed = asyncio.Event()

    def start(self) -> None:
        """Whoever calls this must see to it that the generation is read to its end or failed."""
        request = self.request
        self._meter.accepted()
        for position, (prompt, job) in enumerate(zip(request.prompts, self.jobs, strict=True)):
            starts_text = isinstance(prompt, Conversation) and not prompt.continue_final_message
            added, markers = self.tokenizer.added, job.syntax and job.syntax.markers
            kept = frozenset(token for token in added if added[token].content in markers) if markers else frozenset()
            self._open[self._link.submit(job.tokens, job.sampling, self._caller, self)] = {
                choice: _Choice(
                    position * request.n + choice,
                    job,
                    Detokenizer(self.tokenizer, request.skip_special_tokens, starts_text, kept),
                    StopStrings(request.stop, request.include_stop),
                )
                for choice in range(request.n)
            }

    @property
    def finished(self) -> bool:
        """Whether every choice has ended normally and every delta has been read."""
        return not (self._open or self._unread or self._error)

    async def read(self) -> list[Delta]:
        """Waits for the next deltas, and gives none if `wake` came first. An error comes after all earlier deltas."""
        if not (self._unread or self._error):
            self._resume()
            self._reader_waits = True
            try:
                await self._changed.wait()
            finally:
                self._reader_waits = False
        self._changed.clear()
        if self._error and not self._unread:
            raise self._error
        deltas, self._unread, self._backlog = self._unread, [], 0
        return deltas

    def wake(self) -> None:
        self._changed.set()

    async def fold(self) -> list[Delta]:
        """The whole stream, as one delta for each choice."""
        whole: dict[int, Delta] = {}
        while not self.finished:
            for delta in await self.read():
                if whole.setdefault(delta.index, delta) is not delta:
                    whole[delta.index].extend(delta)
        return [whole[index] for index in sorted(whole)]

    def on_output(self, output: Output) -> None:
        choices = self._open[output.request]
        choice = choices.get(output.choice)
        if choice is None:  # made before the worker saw our Abort
            return
        if output.started is not None:
            self._meter.prompt_started(output.started)
        if output.cached_tokens is not None:
            self.usage.cached_tokens += output.cached_tokens
            self._meter.prompt_read(len(choice.job.tokens), output.cached_tokens)
        if output.prompt_logprobs is not None:
            choice.job.prompt_logprobs = output.prompt_logprobs
        deltas = choice.advance(output, self.usage)
        self._meter.made(deltas[-1].index, len(deltas[-1].tokens), deltas[-1].finish)
        if deltas[-1].finish:
            del choices[output.choice]
            if not output.finish:
                self._link.abort(output.request, output.choice)
            if not choices:
                del self._open[output.request]
                self._link.forget(output.request)
        self._unread += deltas
        self._backlog += len(output.tokens) + len(output.prompt_logprobs or ())
        if self._backlog > _BACKLOG_TOKENS and not self._reader_waits:
            self._pause()
        self._changed.set()

    def fail(self, error: ApiError) -> None:
        """Stops whatever still runs. Does nothing to a generation that has ended."""
        if self._open:
            self._meter.failed(sum(map(len, self._open.values())), error)
            for request in self._open:
                self._link.abort(request)
                self._link.forget(request)
            self._open.clear()
            self._error = error
            self._changed.set()

    def _pause(self) -> None:
        self._paused = True
        for request in self._open:
            self._link.pause(request)

    def _resume(self) -> None:
        if self._paused:
            self._paused = False
            for request in self._open:
                self._link.resume(request)
