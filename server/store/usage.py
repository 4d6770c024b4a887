"""Carries each key's usage from one start of the server to the next."""

from collections.abc import Callable, Mapping
from dataclasses import astuple

from server.inference.metrics import Account, added_up
from server.store.records import Records

Accounts = Callable[[], Mapping[str, Mapping[str, Account]]]  # since this start, by model and then by tenant


class UsageLedger:
    """Adds the usage since this start to that in the records, for each key and model."""

    def __init__(self, records: Records, owners: dict[str, str], accounts: Accounts) -> None:
        self._records = records
        self._owners = owners
        self._accounts = accounts
        rows = records.read_now(lambda connection: connection.execute("SELECT * FROM usage").fetchall())
        self._earlier = {(owner, model): Account(*counts) for owner, model, *counts in rows}
        self._written = dict(self._earlier)

    def of(self, tenant: str) -> dict[str, Account]:
        """A key's whole usage by model, those that are no longer served included."""
        return {model: total for (owner, model), total in self._totals().items() if owner == self._owners[tenant]}

    async def flush(self) -> None:
        """Writes the totals that have changed."""
        due = {key: total for key, total in self._totals().items() if total != self._written.get(key, Account())}
        if rows := [(*key, *astuple(total)) for key, total in due.items()]:
            statement = "REPLACE INTO usage VALUES (?, ?, ?, ?, ?, ?)"
            await self._records.write(lambda connection: connection.executemany(statement, rows), synced=False)
            self._written |= due

    def _totals(self) -> dict[tuple[str, str], Account]:
        """The whole usage, by owner and model."""
        totals = dict(self._earlier)
        for model, accounts in self._accounts().items():
            for tenant, account in accounts.items():
                key = self._owners[tenant], model
                totals[key] = added_up([totals.get(key, Account()), account])
        return totals
