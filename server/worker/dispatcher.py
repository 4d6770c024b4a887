"""Decides which requests are in the worker, and sends it the others when their time comes."""

import itertools

from msgspec.structs import replace

from engine.messages import Abort
from server.worker.channel import WorkerChannel
from server.worker.flights import Flight


class Dispatcher:
    """A flight is in the worker, or held until it can go there, or withdrawn until somebody offers it again."""

    def __init__(self) -> None:
        # New for each sending, since outputs under an old id may be on their way.
        self._ids = itertools.count()
        self.runs: dict[int, Flight] = {}  # by the id that the worker knows
        self._channel: WorkerChannel | None = None
        self._held: set[Flight] = set()
        self._on_trial: Flight | None = None  # the one suspect that is in the worker
        self._last_trials: dict[str, int] = {}  # when each tenant had its latest
        self._last_sendings: dict[str, int] = {}  # likewise

    def attach(self, channel: WorkerChannel) -> None:
        self._channel = channel
        self.dispatch()

    def detach(self) -> list[Flight]:
        """Holds the flights that the worker had, and gives them."""
        flights = list(self.runs.values())
        self._channel = self._on_trial = None
        self.runs.clear()
        for flight in flights:
            flight.run = None
        self._held.update(flights)
        return flights

    def offer(self, flight: Flight) -> None:
        if flight.run is None:
            self._held.add(flight)
            self.dispatch()

    def abort(self, flight: Flight, choice: int | None) -> None:
        if self._channel and flight.run is not None:
            self._channel.send(Abort(flight.run, choice))

    def remove(self, flight: Flight) -> None:
        """From here on, whatever the worker still says about the flight is ignored."""
        self._held.discard(flight)
        if flight.run is not None:
            del self.runs[flight.run]
            flight.run = None
        if flight is self._on_trial:
            self._on_trial = None
            self.dispatch()

    def withdraw(self, flight: Flight) -> None:
        self.abort(flight, None)
        self.remove(flight)

    def retry(self, flight: Flight) -> None:
        """For a flight that the worker has dropped. It goes again at the next `dispatch`."""
        if flight is self._on_trial:
            self._on_trial = None
        self.remove(flight)
        self._held.add(flight)

    def dispatch(self) -> None:
        """Tenants take turns at trials, and none overtakes a suspect of its own, or it might never have one."""
        if self._on_trial and not self._on_trial.suspicion.suspect:
            self._on_trial = None
        channel = self._channel
        if not (self._held and channel and channel.writable):
            return
        blocked: set[str] = set()
        for flight in sorted(self._held, key=self._order):
            trial, tenant = self._on_trial, flight.message.caller.tenant
            if not channel.writable or (trial and trial.suspicion.runs_alone):
                return
            if tenant in blocked or (trial and flight.suspicion.suspect):
                blocked.add(tenant)
                continue
            if flight.suspicion.runs_alone:
                for other in list(self.runs.values()):
                    self.withdraw(other)
                    self._held.add(other)
            if flight.suspicion.suspect:
                self._on_trial, self._last_trials[tenant] = flight, next(self._ids)
            self._send(flight, channel)

    def _order(self, flight: Flight) -> tuple[bool, bool, int, bool, int, int]:
        """The key by which held flights are sorted.

        The likeliest culprit goes first, while there is nobody to take out for it. So do open streams. Otherwise
        tenants take turns at the socket, which one tenant's images could keep full for many seconds.
        """
        caller = flight.message.caller
        return (
            not flight.suspicion.runs_alone,
            caller.background,
            self._last_trials.get(caller.tenant, -1),
            not flight.begun,
            self._last_sendings.get(caller.tenant, -1),
            flight.message.request,
        )

    def _send(self, flight: Flight, channel: WorkerChannel) -> None:
        self._held.remove(flight)
        flight.run = next(self._ids)
        self.runs[flight.run] = flight
        caller = flight.message.caller
        self._last_sendings[caller.tenant] = flight.run
        if flight is self._on_trial:  # other suspects wait for it, so it must not pause
            caller = replace(caller, background=False)
        channel.send(replace(flight.remainder(), request=flight.run, caller=caller))
