"""A real endpoint's failover and real replicas' answering in one process, with stand-ins for Ray and for the worker."""

import contextlib
import pickle
from collections import Counter, deque
from dataclasses import dataclass
from types import SimpleNamespace

import msgspec
from ray.exceptions import RayError

from engine.messages import Failure, Output, Step
from engine.sampling import Logprob
from server.inference.journal import Entry
from server.replicas.answering import Answerer
from server.replicas.exchange import RelayedRequest
from server.replicas.failover import Failover
from server.replicas.relay import RelayedReply
from tests.server.scripted import STATS, ScriptedServer


class Call:
    """What a Ray handle returns for a method that streams."""

    def __init__(self, pieces):
        self._pieces = pieces
        self.cancelled = False

    def __aiter__(self):
        return self._pieces

    def cancel(self):
        self.cancelled = True


def handle_to(answer):
    """Stands in for Ray Serve's handle, whose replicas run `answer(request)`."""
    return SimpleNamespace(answer=SimpleNamespace(remote=lambda *_, request: Call(answer(request))))


def longest_choice(pages):
    entries = [entry for page in pages for entry in msgspec.msgpack.decode(page.entries, type=list[Entry])]
    return max(Counter((draw, output.choice) for draw, output in entries).values(), default=0)


@dataclass
class Death:
    """How a replica is lost."""

    tokens: int = 10_000  # of each choice, at which its worker stops. Otherwise its last piece is lost
    events: int | None = None  # that get through, of those in its last piece
    then: object = None  # called as it dies


class DoomedServer(ScriptedServer):
    """Each replica dies as the next of `deaths` says. Its model says `says(submit, choice)`."""

    def __init__(self, tokenizer):
        super().__init__(tokenizer)
        self.node = "node"
        self.expect(lambda *_: "")

    def expect(self, says, *deaths):
        self.says, self.deaths, self.submits = says, deque(deaths), []
        self._death = None

    def _app(self, link):
        app = super()._app(link)
        self.registry = app.front_end.models
        replica = SimpleNamespace(respond=self.registry.respond, resident=self.registry.resident, failure=None)
        self.replica = replica
        failover = Failover(handle_to(self._answer_until_death), patience=60)

        @contextlib.asynccontextmanager
        async def respond(handler, body, caller):
            pieces = failover.pieces(RelayedRequest.of(handler, body, caller), None, caller)
            reply = RelayedReply(pieces, handler, caller)
            try:
                await reply.begin()
                yield reply
            finally:
                await reply.close()

        self.registry.respond = respond
        return app

    async def _answer_until_death(self, request):
        self.journal_bytes = sum(len(page.entries) for page in request.progress.pages)
        death = self._death = self.deaths.popleft() if self.deaths else None
        answerer = Answerer(self.replica, f"replica-{len(self.deaths)}", self.node)
        async with contextlib.aclosing(answerer.answer(pickle.loads(pickle.dumps(request)))) as pieces:
            async for sent in pieces:
                piece = pickle.loads(pickle.dumps(sent))
                pages = [*request.progress.pages, *filter(None, [piece.page])]
                has_news = piece.events or not piece.streams  # the journal can be ahead of a stream's events
                if not (death and (piece.is_last or (has_news and longest_choice(pages) >= death.tokens))):
                    yield piece
                    continue
                if not piece.is_last:
                    del piece.events[len(piece.events) if death.events is None else death.events :]
                    yield piece
                break
            else:
                return
        if death.then:
            death.then()
        raise RayError

    def _answer(self, submit):
        self.submits.append(submit)
        sampling, runs = submit.sampling, []
        for choice, resumed in submit.outputs.items():
            tokens = self._tokenizer.encode(self.says(submit, choice), False)
            if tokens[: len(resumed)] != resumed:
                return Step([], [Failure(submit.request, "These are not the tokens so far.")], STATS)
            scored = sampling.logprobs is not None
            run = [
                Output(submit.request, choice, [token], None, [Logprob.of(-place, [(token, -place)])] * scored)
                for place, token in enumerate(tokens)
            ]
            run.append(Output(submit.request, choice, [], "stop"))
            runs += list(enumerate(run))[len(resumed) : self._death and self._death.tokens]
        outputs = [output for _, output in sorted(runs, key=lambda each: each[0])]
        if outputs:
            outputs[0].cached_tokens = 1 if submit.resumed is None else 2
            if sampling.prompt_logprobs is not None:
                outputs[0].prompt_logprobs = [Logprob.of(-1, [(token, -1)]) for token in submit.prompt[1:]]
        return Step(outputs, [], STATS)
