"""The histories of stored responses. Each item is a row that names the one before it.

Histories that begin alike share those rows, so each turn of a conversation takes room only for what it adds.
"""

import hashlib
import sqlite3

import msgspec


def save_history(connection: sqlite3.Connection, owner: str, history: bytes) -> int:
    """Adds the items of a JSON array, as far as they are not there yet, and returns the row of the last."""
    items = msgspec.json.decode(history, type=list[msgspec.Raw]) or [msgspec.Raw(b"")]  # an empty one has a row too
    digests = []
    digest = owner.encode()
    for item in items:
        digest = hashlib.sha256(digest + bytes(item)).digest()  # so it stands for the owner and all items up to here
        digests.append(digest)

    shared = len(items)  # becomes the number of first items that are there already
    last: int | None = None
    while shared:
        if row := connection.execute("SELECT id FROM history_items WHERE digest = ?", [digests[shared - 1]]).fetchone():
            last = row[0]
            break
        shared -= 1
    for item, digest in zip(items[shared:], digests[shared:], strict=True):
        added = owner, digest, last, bytes(item)
        last = connection.execute("INSERT INTO history_items VALUES (NULL, ?, ?, ?, ?)", added).lastrowid
    assert last is not None
    return last


def load_history(connection: sqlite3.Connection, last_item: int) -> bytes:
    """The JSON array of the items up to that row."""
    items: list[bytes] = []
    place: int | None = last_item
    while place is not None:
        place, item = connection.execute("SELECT previous, item FROM history_items WHERE id = ?", [place]).fetchone()
        items.append(item)
    return b"[%b]" % b",".join(reversed(items))


def release_history(connection: sqlite3.Connection, last_item: int | None) -> None:
    """Deletes a history's items from its end, up to the first that another history needs."""
    is_needed = (
        "SELECT 1 FROM history_items WHERE previous = :item UNION ALL SELECT 1 FROM responses WHERE last_item = :item "
        "UNION ALL SELECT 1 FROM background WHERE last_item = :item LIMIT 1"
    )
    item = last_item
    while item is not None and not connection.execute(is_needed, {"item": item}).fetchone():
        [previous] = connection.execute("SELECT previous FROM history_items WHERE id = ?", [item]).fetchone()
        connection.execute("DELETE FROM history_items WHERE id = ?", [item])
        item = previous
