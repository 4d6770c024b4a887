"""The engine of a worker that only embeds or reranks."""

import time
from collections.abc import Callable

import torch

from config.logs import startup_warnings
from config.machine import default_threads, measure_memory
from config.settings import Settings
from engine.embedding.encoder import load_encoders
from engine.embedding.encoders import Encoders
from engine.messages import Abort, Embed, Machine, MapBlocks, Ready, ResetCache, Start, Stats, Step, Submit
from engine.models.precision import Precision
from engine.scheduling.batch_share import BatchShare
from engine.startup.cpu import choose_backend, finish_loading
from engine.startup.encoder_plan import plan_encoders


class EncoderEngine:
    compiling = False

    def __init__(self, settings: Settings, start: Start) -> None:
        self._machine = machine = start.machine or Machine(measure_memory(), settings.threads or default_threads())
        self._plan = plan_encoders(settings, start.encoders, machine.memory.least)
        torch.set_num_threads(machine.threads)
        self._backend = choose_backend(settings, Precision(start.encoders[0].dtype), machine.threads, 0)
        self._encoders = Encoders(load_encoders(start.encoders, self._backend), settings.max_num_batched_tokens)
        self.clock: Callable[[], float] = time.perf_counter
        self._share = BatchShare(settings.max_num_batched_tokens)
        finish_loading(settings, self._backend)
        self._resets, self._map_wanted = 0, False

    @property
    def busy(self) -> bool:
        return bool(self._encoders)

    @property
    def progress(self) -> int:
        return self._encoders.progress

    def ready(self) -> Ready:
        plan, state = self._plan, (startup_warnings(), self._machine)
        return Ready(plan.max_model_len, plan.cache_fields(), self._stats(), plan.memory_fields(), *state)

    def receive(self, message: Submit | Embed | ResetCache | MapBlocks | Abort) -> None:
        assert not isinstance(message, Submit)
        if isinstance(message, Embed):
            self._encoders.submit(message)
        elif isinstance(message, Abort):
            self._encoders.abort(message.request)
        self._resets += isinstance(message, ResetCache)
        self._map_wanted |= isinstance(message, MapBlocks)

    def step(self) -> Step:
        encoders, started = self._encoders, self.clock()
        turn = self._share.next_turn(encoders.interactive, encoders.has_batch_work)
        tokens_before = encoders.encoded_tokens
        embedded, failures = encoders.step(contested=False, background=turn.is_batch, most_tokens=turn.most_tokens)
        seconds = self.clock() - started
        if turn.most_tokens is not None:
            self._share.observe_batch(seconds, encoders.encoded_tokens - tokens_before)
        elif not turn.is_batch and encoders.has_batch_work:
            self._share.observe_interactive(seconds)
        step = Step([], failures, self._stats(), embedded, [0] * self._resets, b"" if self._map_wanted else None)
        self._resets, self._map_wanted = 0, False
        return step

    def _stats(self) -> Stats:
        return Stats(0, len(self._encoders), 0, 0, 0, 0, 0, 0, dict(self._backend.launches))
