-- Records of format 1, with one response of the key "secret". Never edit this: add a migration.
BEGIN TRANSACTION;
CREATE TABLE background (id TEXT PRIMARY KEY, owner TEXT NOT NULL, runs INTEGER NOT NULL, is_open INTEGER NOT NULL,
        streams INTEGER NOT NULL, request BLOB NOT NULL, response BLOB NOT NULL);
CREATE TABLE batch_requests (batch TEXT NOT NULL, line INTEGER NOT NULL, custom_id TEXT NOT NULL,
        rank BLOB NOT NULL, body BLOB NOT NULL, PRIMARY KEY (batch, line));
CREATE TABLE batch_results (batch TEXT NOT NULL, line INTEGER NOT NULL, failed INTEGER NOT NULL,
        result BLOB NOT NULL, PRIMARY KEY (batch, line));
CREATE TABLE batches (place INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, owner TEXT NOT NULL,
        input_file TEXT NOT NULL, output_seconds INTEGER, loaded INTEGER NOT NULL, ended INTEGER NOT NULL,
        batch BLOB NOT NULL);
CREATE TABLE deleted_files (id TEXT PRIMARY KEY, owner TEXT NOT NULL, place INTEGER NOT NULL,
        deleted_at INTEGER NOT NULL);
CREATE TABLE files (place INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, owner TEXT NOT NULL,
        filename TEXT NOT NULL, purpose TEXT NOT NULL, bytes INTEGER NOT NULL, created_at INTEGER NOT NULL,
        expires_at INTEGER);
CREATE TABLE responses (owner TEXT NOT NULL, id TEXT NOT NULL, response BLOB NOT NULL, history BLOB NOT NULL,
        PRIMARY KEY (owner, id));
INSERT INTO "responses" VALUES('b33ad252cafc967d3b9d69b8226ede00ce57917084f9e8fcb3b6a13c85eb90a9','resp_1',X'7B7D',X'5B5D');
CREATE TABLE usage (owner TEXT NOT NULL, model TEXT NOT NULL, requests INTEGER NOT NULL,
        prompt_tokens INTEGER NOT NULL, cached_tokens INTEGER NOT NULL, completion_tokens INTEGER NOT NULL,
        PRIMARY KEY (owner, model));
CREATE INDEX files_by_owner ON files (owner, place);
CREATE INDEX batches_by_owner ON batches (owner, place);
CREATE INDEX open_batches ON batches (input_file) WHERE NOT ended;
CREATE INDEX batch_order ON batch_requests (batch, rank, line);
COMMIT;
PRAGMA application_id = 1331917942;
PRAGMA user_version = 1;
