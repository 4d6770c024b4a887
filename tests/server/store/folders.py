"""Looks into a data folder, and makes its disk fail."""

import contextlib
import errno
import os
import sqlite3


def execute(folder, statement):
    with contextlib.closing(sqlite3.connect(folder / "octavo.sqlite3")) as connection, connection:
        return connection.execute(statement).fetchall()


def make_read_only(monkeypatch):
    """For a server that has yet to start. Permissions would not stop a test that runs as root."""

    def read_only(path, flags, *more, real=os.open, **options):
        if flags & os.O_CREAT:
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return real(path, flags, *more, **options)

    monkeypatch.setattr(os, "open", read_only)


def refuse_writes(server, refuses=True):
    """Makes SQLite fail each write of a scripted server that is running."""
    server.records.read_now(lambda connection: connection.execute(f"PRAGMA query_only = {refuses}"))
