"""The tables of the records, and the way from each version of them to the next. docs/data-dir.md describes them."""

import sqlite3
from collections.abc import Sequence

APPLICATION_ID = int.from_bytes(b"Octv")

# Entry N takes version N to N + 1. One that has been released never changes.
# They keep to SQLite 3.24, since some systems' is too old for DROP COLUMN.
MIGRATIONS = [
    """
    CREATE TABLE responses (owner TEXT NOT NULL, id TEXT NOT NULL, response BLOB NOT NULL, history BLOB NOT NULL,
        PRIMARY KEY (owner, id));
    CREATE TABLE background (id TEXT PRIMARY KEY, owner TEXT NOT NULL, runs INTEGER NOT NULL, is_open INTEGER NOT NULL,
        streams INTEGER NOT NULL, request BLOB NOT NULL, response BLOB NOT NULL);
    CREATE TABLE usage (owner TEXT NOT NULL, model TEXT NOT NULL, requests INTEGER NOT NULL,
        prompt_tokens INTEGER NOT NULL, cached_tokens INTEGER NOT NULL, completion_tokens INTEGER NOT NULL,
        PRIMARY KEY (owner, model));
    CREATE TABLE files (place INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, owner TEXT NOT NULL,
        filename TEXT NOT NULL, purpose TEXT NOT NULL, bytes INTEGER NOT NULL, created_at INTEGER NOT NULL,
        expires_at INTEGER);
    CREATE INDEX files_by_owner ON files (owner, place);
    CREATE TABLE deleted_files (id TEXT PRIMARY KEY, owner TEXT NOT NULL, place INTEGER NOT NULL,
        deleted_at INTEGER NOT NULL);
    CREATE TABLE batches (place INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, owner TEXT NOT NULL,
        input_file TEXT NOT NULL, output_seconds INTEGER, loaded INTEGER NOT NULL, ended INTEGER NOT NULL,
        batch BLOB NOT NULL);
    CREATE INDEX batches_by_owner ON batches (owner, place);
    CREATE INDEX open_batches ON batches (input_file) WHERE NOT ended;
    CREATE TABLE batch_requests (batch TEXT NOT NULL, line INTEGER NOT NULL, custom_id TEXT NOT NULL,
        rank BLOB NOT NULL, body BLOB NOT NULL, PRIMARY KEY (batch, line));
    CREATE INDEX batch_order ON batch_requests (batch, rank, line);
    CREATE TABLE batch_results (batch TEXT NOT NULL, line INTEGER NOT NULL, failed INTEGER NOT NULL,
        result BLOB NOT NULL, PRIMARY KEY (batch, line));
    """,
    """
    DROP TABLE batch_requests;
    ALTER TABLE batches RENAME TO old_batches;
    CREATE TABLE batches (place INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, owner TEXT NOT NULL,
        input_file TEXT NOT NULL, output_seconds INTEGER, ended INTEGER NOT NULL, batch BLOB NOT NULL,
        held_bytes INTEGER NOT NULL DEFAULT 0, written_line INTEGER NOT NULL DEFAULT 0,
        output_bytes INTEGER NOT NULL DEFAULT 0, error_bytes INTEGER NOT NULL DEFAULT 0);
    INSERT INTO batches (place, id, owner, input_file, output_seconds, ended, batch)
        SELECT place, id, owner, input_file, output_seconds, ended, batch FROM old_batches;
    DROP TABLE old_batches;
    CREATE INDEX batches_by_owner ON batches (owner, place);
    CREATE INDEX open_batches ON batches (input_file) WHERE NOT ended;

    -- What counts against each owner's quota of files. `file_bytes` includes the room that its batches hold.
    CREATE TABLE file_store (owner TEXT PRIMARY KEY, file_bytes INTEGER NOT NULL DEFAULT 0,
        record_bytes INTEGER NOT NULL DEFAULT 0);
    UPDATE batches SET held_bytes = (SELECT total(length(result)) FROM batch_results WHERE batch = batches.id);
    INSERT INTO file_store (owner) SELECT owner FROM files UNION SELECT owner FROM batches;
    UPDATE file_store SET
        file_bytes = (SELECT total(max(bytes, 4096)) FROM files WHERE owner = file_store.owner)
            + (SELECT total(held_bytes) FROM batches WHERE owner = file_store.owner),
        record_bytes = (SELECT total(length(batch)) FROM batches WHERE owner = file_store.owner);
    CREATE TRIGGER file_added AFTER INSERT ON files BEGIN
        INSERT OR IGNORE INTO file_store (owner) VALUES (new.owner);
        UPDATE file_store SET file_bytes = file_bytes + max(new.bytes, 4096) WHERE owner = new.owner;
    END;
    CREATE TRIGGER file_removed AFTER DELETE ON files BEGIN
        UPDATE file_store SET file_bytes = file_bytes - max(old.bytes, 4096) WHERE owner = old.owner;
    END;
    CREATE TRIGGER batch_added AFTER INSERT ON batches BEGIN
        UPDATE file_store SET file_bytes = file_bytes + new.held_bytes, record_bytes = record_bytes + length(new.batch)
            WHERE owner = new.owner;
    END;
    CREATE TRIGGER batch_changed AFTER UPDATE ON batches BEGIN
        UPDATE file_store SET file_bytes = file_bytes + new.held_bytes - old.held_bytes,
            record_bytes = record_bytes + length(new.batch) - length(old.batch) WHERE owner = new.owner;
    END;
    CREATE TRIGGER batch_removed AFTER DELETE ON batches BEGIN
        UPDATE file_store SET record_bytes = record_bytes - length(old.batch) WHERE owner = old.owner;
    END;

    ALTER TABLE responses RENAME TO old_responses;
    ALTER TABLE background RENAME TO old_background;

    CREATE TABLE history_items (id INTEGER PRIMARY KEY, owner TEXT NOT NULL, digest BLOB UNIQUE, previous INTEGER,
        item BLOB NOT NULL);
    CREATE INDEX items_by_previous ON history_items (previous);
    CREATE TABLE responses (owner TEXT NOT NULL, id TEXT NOT NULL, expires_at INTEGER NOT NULL,
        last_item INTEGER NOT NULL, response BLOB NOT NULL, events BLOB NOT NULL, PRIMARY KEY (owner, id));
    CREATE INDEX responses_by_expiry ON responses (expires_at);
    CREATE INDEX responses_by_item ON responses (last_item);
    CREATE TABLE background (id TEXT PRIMARY KEY, owner TEXT NOT NULL, runs INTEGER NOT NULL, is_open INTEGER NOT NULL,
        streams INTEGER NOT NULL, cancelled INTEGER NOT NULL, seed INTEGER, last_item INTEGER, request BLOB NOT NULL,
        response BLOB NOT NULL);
    CREATE INDEX background_by_item ON background (last_item);

    -- What counts against each owner's quota: the JSON, and 256 bytes for each row.
    CREATE TABLE response_bytes (owner TEXT PRIMARY KEY, bytes INTEGER NOT NULL);
    CREATE TRIGGER item_added AFTER INSERT ON history_items BEGIN
        INSERT INTO response_bytes VALUES (new.owner, 256 + length(new.item))
        ON CONFLICT (owner) DO UPDATE SET bytes = bytes + excluded.bytes; END;
    CREATE TRIGGER item_deleted AFTER DELETE ON history_items BEGIN
        UPDATE response_bytes SET bytes = bytes - 256 - length(old.item) WHERE owner = old.owner; END;
    CREATE TRIGGER response_added AFTER INSERT ON responses BEGIN
        INSERT INTO response_bytes VALUES (new.owner, 256 + length(new.response) + length(new.events))
        ON CONFLICT (owner) DO UPDATE SET bytes = bytes + excluded.bytes; END;
    CREATE TRIGGER response_deleted AFTER DELETE ON responses BEGIN
        UPDATE response_bytes SET bytes = bytes - 256 - length(old.response) - length(old.events)
        WHERE owner = old.owner; END;
    CREATE TRIGGER background_added AFTER INSERT ON background BEGIN
        INSERT INTO response_bytes VALUES (new.owner, 256 + length(new.request) + length(new.response))
        ON CONFLICT (owner) DO UPDATE SET bytes = bytes + excluded.bytes; END;
    CREATE TRIGGER background_deleted AFTER DELETE ON background BEGIN
        UPDATE response_bytes SET bytes = bytes - 256 - length(old.request) - length(old.response)
        WHERE owner = old.owner; END;

    -- An old history becomes one row, which holds all its items.
    INSERT INTO history_items SELECT rowid, owner, NULL, NULL, substr(history, 2, length(history) - 2)
        FROM old_responses WHERE id NOT LIKE '%/events';
    INSERT INTO responses SELECT owner, id, strftime('%s', 'now') + 30 * 24 * 3600, rowid, response,
        coalesce((SELECT response FROM old_responses WHERE owner = old.owner AND id = old.id || '/events'), x'')
        FROM old_responses AS old WHERE id NOT LIKE '%/events';
    INSERT INTO background SELECT id, owner, runs, is_open, streams, 0, NULL, NULL, request, response
        FROM old_background WHERE (owner, id) NOT IN (SELECT owner, id FROM old_responses) ORDER BY rowid;
    DROP TABLE old_responses;
    DROP TABLE old_background;
    """,
]

# By version: views that show its tables as the latest version's, for a disk that cannot take the upgrade.
# SQLite looks for a name among the temporary ones first.
READ_ONLY_VIEWS = {
    1: """
    CREATE TEMP VIEW file_store AS SELECT owner, max(bytes, 4096) AS file_bytes, 0 AS record_bytes FROM main.files;
    CREATE TEMP VIEW history_items AS SELECT rowid AS id, NULL AS previous,
        substr(history, 2, length(history) - 2) AS item FROM main.responses;
    CREATE TEMP VIEW responses AS SELECT owner, id, strftime('%s', 'now') + 30 * 24 * 3600 AS expires_at,
        rowid AS last_item, response,
        coalesce((SELECT response FROM main.responses WHERE owner = old.owner AND id = old.id || '/events'), x'')
        AS events FROM main.responses AS old WHERE id NOT LIKE '%/events';
    CREATE TEMP VIEW background AS SELECT rowid, id, owner, runs, is_open, streams, 0 AS cancelled, NULL AS seed,
        NULL AS last_item, request, response
        FROM main.background WHERE (owner, id) NOT IN (SELECT owner, id FROM main.responses);
    CREATE TEMP VIEW response_bytes AS SELECT owner, sum(512 + length(response) + length(history)) AS bytes
        FROM main.responses GROUP BY owner;
    """,
}


def version_of(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def migrate(connection: sqlite3.Connection, migrations: Sequence[str]) -> None:
    """Brings a database up to the latest version.

    Each step is one transaction with its version, so a start that is killed leaves the old or the new.
    """
    current = version_of(connection)
    for version, script in enumerate(migrations[current:], current + 1):
        marks = f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {version};"
        connection.executescript(f"BEGIN IMMEDIATE; {script}; {marks} COMMIT;")
