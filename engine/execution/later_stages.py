"""The worker's view of the stages after the first: reads their answers, and notices when one is lost.

A lost stage ends the worker. Its successor builds every stage anew and takes the requests up, as after any other death.
"""

import threading
import time
import weakref
from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, NoReturn

import structlog

from config.errors import first_line
from engine.execution.orders import Failed, Order, Progress, Query, StageLink, decode, encode

_LEAST_LOOKS = 8  # in each stall-timeout. Counting looks, not seconds, forgives the time that the worker stood still.
_LOOK_SECONDS = 1.0  # at most, between two looks
_INQUIRY_SECONDS = 1.0  # that the earlier stages get to show that an error was theirs


class StageLostError(Exception):
    """A stage has died, hangs or cannot be reached. That has been logged, and the worker has to end."""

    def __init__(self, message: str, from_outside: bool) -> None:
        super().__init__(message)
        self.from_outside = from_outside  # so the requests that it had are unlikely to be the cause


class StageFailedError(Exception):
    """A stage has failed at one order, and can go on."""


@dataclass(slots=True)
class _Sighting:
    """What the watch has seen of one stage."""

    question: Future[bytes] | None = None  # that it has yet to answer
    progress: int | None = None
    still_looks: int = 0  # in a row, with no answer or with the same progress


class LaterStages:
    """The links to the stages from 1 on, and a thread that watches them."""

    def __init__(self, links: Sequence[StageLink], stall_timeout: float) -> None:
        """The stages have been loaded. The watch raises `StageLostError` in its own thread."""
        self.links = dict(enumerate(links, start=1))  # by the stage's number
        self.last = len(links)
        self.progress = 0  # grows while the watch, and not the front end, is the one to judge a stage's silence
        self._stall_timeout = stall_timeout
        self._looks = max(_LEAST_LOOKS, round(stall_timeout / _LOOK_SECONDS))
        self._sightings = {stage: _Sighting() for stage in self.links}
        self._lost: StageLostError | None = None
        self._losing = threading.Lock()
        arguments = (weakref.ref(self), stall_timeout / self._looks)
        threading.Thread(target=_watch, args=arguments, name="stage watch", daemon=True).start()

    def read(self, stage: int, answer: Future[bytes]) -> Any:
        """Waits for a stage's answer. It raises `StageFailedError` or `StageLostError` in place of a bad one."""
        self.check()
        try:
            data = answer.result()
        except Exception as error:
            self._lose_first_gone(stage, error)
        message = decode(data)
        if not isinstance(message, Failed):
            return message
        if message.is_fatal:
            self._lose(message.stage, f"is unusable after {message.error}", from_outside=False)
        failure = StageFailedError(f"{self._name(message.stage)} failed with {message.error}")
        failure.add_note(message.traceback)
        raise failure

    def order_all(self, order: Order) -> list[Any]:
        """Gives every stage the same order, and returns their answers."""
        answers = {stage: link.send(encode(order)) for stage, link in self.links.items()}
        return [self.read(stage, answer) for stage, answer in answers.items()]

    def ask_each(self, queries: Sequence[Query]) -> list[Any]:
        """Gives each stage its own query, and returns their answers."""
        pairs = zip(self.links.items(), queries, strict=True)
        answers = {stage: link.ask(encode(query)) for (stage, link), query in pairs}
        return [self.read(stage, answer) for stage, answer in answers.items()]

    def check(self) -> None:
        """Raises if a stage has been lost."""
        if self._lost:
            raise self._lost

    def look(self) -> None:
        """Reads each stage's answer to the last look, and asks again."""
        for stage, seen in self._sightings.items():
            if seen.question and not seen.question.done():
                seen.still_looks += 1
                if seen.still_looks > self._looks:
                    self._lose(stage, f"has not answered for {self._stall_timeout:g} seconds", from_outside=True)
            else:
                progress = self.read(stage, seen.question) if seen.question else None
                is_still = progress is not None and progress == seen.progress
                seen.still_looks = seen.still_looks + 1 if is_still else 0
                seen.progress = progress
                if seen.still_looks > self._looks:
                    self._lose(stage, f"made no progress for {self._stall_timeout:g} seconds", from_outside=False)
                seen.question = self.links[stage].ask(encode(Progress()))
            if seen.still_looks or seen.progress is not None:
                self.progress += 1

    def _lose_first_gone(self, stage: int, error: Exception) -> NoReturn:
        """Gives up the stage whose answer is an error, or an earlier one whose end has only reached it as its rows."""
        questions = {earlier: self.links[earlier].ask(encode(Progress())) for earlier in range(1, stage)}
        wait(questions.values(), _INQUIRY_SECONDS)
        for earlier, question in questions.items():
            if question.done() and isinstance(its_error := question.exception(), Exception):
                self._lose(earlier, f"is gone ({first_line(its_error)})", from_outside=True)
        self._lose(stage, f"is gone ({first_line(error)})", from_outside=True)

    def _lose(self, stage: int, ending: str, from_outside: bool) -> NoReturn:
        with self._losing:
            if self._lost is None:
                message = f"{self._name(stage)} {ending}. The worker ends, and its successor starts every stage anew."
                structlog.get_logger().error("stage_lost", message=message, stage=stage, where=self.links[stage].where)
                self._lost = StageLostError(message, from_outside)
        raise self._lost

    def _name(self, stage: int) -> str:
        return f"Stage {stage}, {self.links[stage].where},"


def _watch(reference: weakref.ref[LaterStages], seconds: float) -> None:
    """Looks at the stages every so many seconds, for as long as anything else refers to them."""
    while stages := reference():
        stages.look()
        del stages
        time.sleep(seconds)
