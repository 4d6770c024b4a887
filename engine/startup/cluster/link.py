"""The worker's way to a stage that is a Ray actor."""

import itertools
import threading
import time
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

import ray
import structlog
from ray.exceptions import ActorUnavailableError, RayError, RayTaskError

from config.errors import StartupError

_LOG_SECONDS = 0.5  # between two calls for an actor's log
_LONGEST_REASON = 300  # characters


class RayLink:
    """The `StageLink` to one `StageActor`. A thread of its own copies the actor's log into the worker's."""

    def __init__(self, actor: Any, node: str, stage: int, stall_timeout: float) -> None:
        self.actor = actor
        self.where = f"on {node}"
        self._node = node
        self._stage = stage
        self._stall_timeout = stall_timeout
        self._relays = itertools.count()
        self._copying = threading.Lock()
        self._while_starting: list[Future[Any]] | None = []  # the calls that fail if the actor falls silent

    def send(self, order: bytes, rows: object = None) -> Future[bytes]:
        return self._future(self.actor.obey.remote(order, rows))

    def relay(self, order: bytes, rows: object) -> int:
        """Returns a number by which the next actor knows the rows.

        With an object reference, Ray would hold the next stage's order back until the rows were there, and bring small
        ones through the worker.
        """
        number = next(self._relays)
        self.actor.relay.remote(number, order, rows)
        return number

    def ask(self, query: bytes) -> Future[bytes]:
        return self._future(self.actor.answer.remote(query))

    def wait_for(self, reference: Any, seconds: float) -> Any:
        """The result of one of the calls that start the actor. Raises StartupError in place of any failure."""
        subject = f"Stage {self._stage}, {self.where},"
        try:
            return ray.get(reference, timeout=seconds)
        except StartupError as error:  # Ray raises a class that derives from the actor's own
            cause = error.cause if isinstance(error, RayTaskError) else error
            raise StartupError(f"{subject} cannot start: {cause}") from error
        except TimeoutError:
            raise StartupError(f"{subject} has not started after {seconds:g} seconds.") from None
        except RayError as error:
            raise StartupError(
                f"{subject} cannot start ({_reason(error)}). Each node needs the same Octavo, in the Python that runs "
                "its `ray start`."
            ) from error

    def follow_log(self) -> None:
        """Copies the actor's log from now on, until the actor is gone."""
        threading.Thread(target=self._follow_log, name="stage log", daemon=True).start()

    def finish_starting(self) -> None:
        """Copies what the actor has logged so far, and leaves it to `LaterStages` to notice its silence."""
        self._while_starting = None
        with suppress(RayError):
            self._copy_log()

    def _future(self, reference: Any) -> Future[bytes]:
        """A call's result, or an error whose first line says what Ray knows of the cause."""
        answer = Future[bytes]()

        def settle(done: Future[bytes]) -> None:
            with suppress(InvalidStateError):
                if error := done.exception():
                    answer.set_exception(ConnectionError(_reason(error)))
                else:
                    answer.set_result(done.result())

        reference.future().add_done_callback(settle)
        if (starting := self._while_starting) is not None:
            starting.append(answer)
        return answer

    def _follow_log(self) -> None:
        """Loading may take any time, so only the silence of this thread's calls shows that the actor froze in it."""
        while True:
            try:
                self._copy_log()
            except TimeoutError:
                for answer in self._while_starting or ():
                    with suppress(InvalidStateError):
                        answer.set_exception(TimeoutError(f"it has not answered for {self._stall_timeout:g} seconds"))
            except ActorUnavailableError:
                pass  # for now
            except RayError:
                return  # its other calls fail too, and say so
            time.sleep(_LOG_SECONDS)

    def _copy_log(self) -> None:
        with self._copying:
            for event in ray.get(self.actor.take_events.remote(), timeout=self._stall_timeout):
                write = getattr(structlog.get_logger(), event.pop("level"))
                message = f"Stage {self._stage}, {self.where}: {event.pop('message', '')}"
                write(event.pop("event"), **event | {"message": message, "stage": self._stage, "node": self._node})


def _reason(error: BaseException) -> str:
    """The last line of one of Ray's errors, which has the cause. Those before it list the actor's ids."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    reason = lines[-1].strip().partition(" Some common causes")[0].rstrip(".")
    return reason if len(reason) <= _LONGEST_REASON else f"{reason[:_LONGEST_REASON]}..."
