"""A later stage's end of its link: it takes encoded orders and queries, and returns encoded answers."""

import time
import traceback
from collections.abc import Callable
from typing import Any

import torch

from config.errors import StartupError
from engine.execution import orders
from engine.execution.orders import Failed, Finished, Rows, StageReport, decode, encode
from engine.execution.stage import ComputedLogits, EarlyStage, LastStage, Stage


class StageServer:
    """Serves one stage, wherever that runs. One thread calls `obey`, and any other may call `answer` meanwhile."""

    def __init__(self, build: Callable[[Any], Stage]) -> None:
        """`build` makes the stage of what the `Load` order brings."""
        self.stage: Stage | None = None
        self._build = build
        self._number = 0
        self._kept_logits: dict[int, ComputedLogits] = {}  # by step
        self._orders = 0
        self._is_busy = False

    @torch.inference_mode()
    def obey(self, order: bytes, rows: bytes | None = None) -> bytes:
        """Carries an order out. `rows` is the answer of the stage before, for an order that comes with one."""
        self._orders += 1
        self._is_busy = True
        try:
            return encode(self._obey(decode(order), decode(rows) if rows else None, len(order) + len(rows or b"")))
        except Exception as error:
            return encode(self._failed(error))
        finally:
            self._is_busy = False

    @torch.inference_mode()
    def answer(self, query: bytes) -> bytes:
        stage = self.stage
        assert stage, "queries follow the answer to Load"
        match decode(query):
            case orders.Progress():
                return encode(self._orders + stage.progress if self._is_busy else None)
            case orders.CopyOut(block):
                part = bytearray(stage.storage.block_bytes)
                stage.storage.copy_out(block, memoryview(part))
                return encode(part)
            case orders.CopyIn(block, payload):
                stage.storage.copy_in(block, memoryview(bytearray(payload)))
        return encode(None)

    def _obey(self, order: orders.Order, rows: Rows | Failed | None, received_bytes: int) -> object:
        if isinstance(order, orders.Load):
            self._number = order.stage
            self.stage = self._build(order.start)
            return None
        stage = self.stage
        assert stage, "Load comes first"
        match order:
            case orders.Grow(blocks, insist):
                return stage.storage.grow_to(blocks, insist)
            case orders.Wait():
                stage.wait()
                return None
            case orders.Draft(step):
                assert isinstance(stage, LastStage)
                return [work.drafts for work in stage.prepare(step, stage.begin_step(stay_on_device=False))]
            case orders.DrawMore(number, draws):
                return self._kept_logits[number].start_draws(draws, more_may_follow=True).read()
        assert rows
        return self._take_step(stage, order, rows, received_bytes)

    def _take_step(
        self, stage: Stage, order: orders.Advance | orders.Finish, rows: Rows | Failed, received_bytes: int
    ) -> Rows | Finished | Failed:
        """Runs its part of a step. When it returns, the device has done so too."""
        started = time.perf_counter()

        def reports(before: Rows) -> tuple[StageReport, ...]:
            return (*before.reports, StageReport(time.perf_counter() - started, received_bytes, stage.launches))

        stage.copy_blocks(order.copies)
        if isinstance(rows, Failed):
            return rows
        received = rows.activations(stage.backend.torch_device)
        if isinstance(order, orders.Advance):
            assert isinstance(stage, EarlyStage)
            arrays = Rows.arrays_of(stage.advance(order.spans, received))
            return Rows(arrays, reports(rows))

        assert isinstance(stage, LastStage)
        self._kept_logits = {step: kept for step, kept in self._kept_logits.items() if step >= order.oldest_step}
        unread = stage.begin_step(stay_on_device=False)
        if stage.draft_runner and order.undrafted:
            stage.draft_runner.follow([order.spans[place] for place in order.undrafted])
        logits = stage.forward(order.spans, order.wanted, unread, received)
        draws = logits.start_draws(order.draws, order.keep_logits) if order.draws else None
        logits.end_step()()
        if order.keep_logits:
            self._kept_logits[order.step] = logits
        return Finished(draws.read() if draws else [], logits.scores(), reports(rows))

    def _failed(self, error: Exception) -> Failed:
        """Describes the exception that is being handled, and finds out whether the stage has survived it."""
        text = str(error) if isinstance(error, StartupError) else repr(error)
        return Failed(self._number, text, traceback.format_exc(), is_fatal=not self._is_usable())

    def _is_usable(self) -> bool:
        if self.stage is None:
            return False
        try:
            self.stage.wait()
        except Exception:
            return False
        return True
