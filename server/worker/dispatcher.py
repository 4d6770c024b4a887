"""Decides which requests are in the worker, and sends it the others when their time comes."""

import itertools

from msgspec.structs import replace

from engine.messages import Abort
from server.worker.channel import WorkerChannel
from server.worker.flights import Flight


class Dispatcher:
    """Sends flights to the worker, in a fair order and with at most one suspect there at a time.

    A flight is in the worker, or held until it can go there, or withdrawn until somebody offers it again. A suspect
    that is in the worker is on trial: see `server.worker.suspicion`.
    """

    def __init__(self) -> None:
        # New for each sending, since outputs under an old id may be on their way.
        self._ids = itertools.count()
        self.in_worker: dict[int, Flight] = {}  # by the id that the worker knows
        self._channel: WorkerChannel | None = None
        self._held: set[Flight] = set()
        self._on_trial: Flight | None = None  # the one suspect that is in the worker
        self._last_trials: dict[str, int] = {}  # when each tenant had its latest
        self._last_sendings: dict[str, int] = {}  # when each tenant last had a flight sent

    def attach(self, channel: WorkerChannel) -> None:
        """Starts to send to a new worker."""
        self._channel = channel
        self.dispatch()

    def detach(self) -> list[Flight]:
        """Lets go of a lost worker, and returns the flights that it had. They are held for the next one."""
        flights = list(self.in_worker.values())
        self._channel = None
        self._on_trial = None
        self.in_worker.clear()
        for flight in flights:
            flight.worker_id = None
        self._held.update(flights)
        return flights

    def offer(self, flight: Flight) -> None:
        """Sends a new or withdrawn flight to the worker, now or as soon as it may go."""
        if flight.worker_id is None:
            self._held.add(flight)
            self.dispatch()

    def abort(self, flight: Flight, choice: int | None) -> None:
        """Tells the worker to stop one choice, or with None all of them."""
        if self._channel and flight.worker_id is not None:
            self._channel.send(Abort(flight.worker_id, choice))

    def remove(self, flight: Flight) -> None:
        """Forgets a flight. From here on, whatever the worker still says about it is ignored."""
        self._held.discard(flight)
        if flight.worker_id is not None:
            del self.in_worker[flight.worker_id]
            flight.worker_id = None
        if flight is self._on_trial:
            self._on_trial = None
            self.dispatch()

    def withdraw(self, flight: Flight) -> None:
        """Takes a flight out of the worker until it is offered again."""
        self.abort(flight, None)
        self.remove(flight)

    def retry(self, flight: Flight) -> None:
        """Holds a flight that the worker has dropped, so that it goes again at the next `dispatch`."""
        if flight is self._on_trial:
            self._on_trial = None
        self.remove(flight)
        self._held.add(flight)

    def dispatch(self) -> None:
        """Sends the held flights that may go now.

        Tenants take turns at trials. No flight overtakes a suspect of its tenant, which might then never be tried.
        """
        if self._on_trial and not self._on_trial.suspicion.suspect:
            self._on_trial = None
        channel = self._channel
        if not (self._held and channel and channel.writable):
            return
        blocked: set[str] = set()
        for flight in sorted(self._held, key=self._order):
            trial = self._on_trial
            tenant = flight.message.caller.tenant
            if not channel.writable or (trial and trial.suspicion.runs_alone):
                return
            if tenant in blocked or (trial and flight.suspicion.suspect):
                blocked.add(tenant)
                continue
            if flight.suspicion.runs_alone:
                for other in list(self.in_worker.values()):
                    self.withdraw(other)
                    self._held.add(other)
            if flight.suspicion.suspect:
                self._on_trial = flight
                self._last_trials[tenant] = next(self._ids)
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
        flight.worker_id = next(self._ids)
        self.in_worker[flight.worker_id] = flight
        caller = flight.message.caller
        self._last_sendings[caller.tenant] = flight.worker_id
        if flight is self._on_trial:  # other suspects wait for it, so it must not pause
            caller = replace(caller, background=False)
        channel.send(replace(flight.remainder(), request=flight.worker_id, caller=caller))
