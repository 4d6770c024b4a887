"""One request in flight: turns the worker's outputs into the stream of deltas that every protocol reads."""

import asyncio
from dataclasses import dataclass

from engine.messages import FinishReason, Logprob, Output, Sampling
from server.choice_text import Detokenizer, StopStrings
from server.errors import ApiError
from server.request import Conversation, Delta, GenerationRequest, Usage
from server.tokenizer import Tokenizer
from server.worker_link import WorkerLink


@dataclass
class Job:
    """One prompt, ready for the worker."""

    tokens: list[int]
    sampling: Sampling
    prompt_logprobs: list[Logprob] | None = None  # for tokens[1:]; there by the time of the prompt's first delta


class _Choice:
    def __init__(self, index: int, job: Job, detokenizer: Detokenizer, stops: StopStrings) -> None:
        self.job = job
        self._index = index
        self._detokenizer = detokenizer
        self._stops = stops

    def advance(self, output: Output) -> Delta:
        """Goes token by token, so that a stop string ends the choice at the same token however they were grouped."""
        stops, text, count = self._stops, "", 0
        for token in output.tokens:
            count += 1
            if token not in self.job.sampling.stop_token_ids:
                text += stops.push(self._detokenizer.push(token))
            if stops.matched:
                break
        if output.finish and not stops.matched:
            text += stops.push(self._detokenizer.flush()) + stops.flush()
        finish: FinishReason | None = "stop" if stops.matched else output.finish
        return Delta(self._index, text, output.tokens[:count], (output.logprobs or [])[:count], finish)


class Generation:
    def __init__(self, request: GenerationRequest, jobs: list[Job], tokenizer: Tokenizer, link: WorkerLink) -> None:
        self.request = request
        self.jobs = jobs
        self.tokenizer = tokenizer
        self.usage = Usage(prompt_tokens=sum(len(job.tokens) for job in jobs))
        self._link = link
        self._open: dict[int, dict[int, _Choice]] = {}  # by the worker's request id, then by choice
        self._unread: list[Delta] = []
        self._error: ApiError | None = None
        self._changed = asyncio.Event()

    def start(self) -> None:
        """Whoever calls this must see to it that the generation is read to its end or failed."""
        request = self.request
        for position, (prompt, job) in enumerate(zip(request.prompts, self.jobs, strict=True)):
            starts_text = isinstance(prompt, Conversation) and not prompt.continue_final_message
            self._open[self._link.submit(job.tokens, job.sampling, self)] = {
                choice: _Choice(
                    position * request.n + choice,
                    job,
                    Detokenizer(self.tokenizer, request.skip_special_tokens, starts_text),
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
            await self._changed.wait()
        self._changed.clear()
        if self._error and not self._unread:
            raise self._error
        deltas, self._unread = self._unread, []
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
        self.usage.cached_tokens += output.cached_tokens or 0
        if output.prompt_logprobs is not None:
            choice.job.prompt_logprobs = output.prompt_logprobs
        delta = choice.advance(output)
        self.usage.completion_tokens += len(delta.tokens)
        if delta.finish:
            del choices[output.choice]
            if not output.finish:
                self._link.abort(output.request, output.choice)
            if not choices:
                del self._open[output.request]
                self._link.forget(output.request)
        self._unread.append(delta)
        self._changed.set()

    def fail(self, error: ApiError) -> None:
        """Stops whatever still runs. Does nothing to a generation that has ended."""
        if self._open:
            for request in self._open:
                self._link.abort(request)
                self._link.forget(request)
            self._open.clear()
            self._error = error
            self._changed.set()
