"""Tells the front end that the worker is getting on, when no step ends to say so."""

import contextlib
import threading
import time
from collections.abc import Callable

_BEATS = 4  # for each stall-timeout


def start_pulse(progress: Callable[[], object], beat: Callable[[], None], stall_timeout: float) -> None:
    """Beats only when `progress` has changed, so that a hung step is as silent as a stopped process."""

    def run() -> None:
        before = progress()
        with contextlib.suppress(ConnectionError):
            while True:
                time.sleep(min(stall_timeout / _BEATS, 60))
                if (now := progress()) != before:
                    before = now
                    beat()

    threading.Thread(target=run, name="pulse", daemon=True).start()
