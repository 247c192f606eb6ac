-- Format 1. Several servers on one root share this file.

CREATE TABLE documents (
    id INTEGER PRIMARY KEY,
    source TEXT NOT NULL,
    origin TEXT NOT NULL CHECK (origin IN ('file', 'added')),
    stamp TEXT,                          -- Of a file, as it was before it was read.
    content TEXT,                        -- Of an added document: the only copy, so never dropped.
    metadata TEXT NOT NULL DEFAULT '{}',
    skipped TEXT,
    detail TEXT,
    UNIQUE (source, origin)
);
CREATE INDEX skipped_documents ON documents (skipped) WHERE skipped IS NOT NULL;

-- One row for each value that a filter can match. Values are JSON, so that true is not 1.
CREATE TABLE fields (
    name TEXT NOT NULL,
    value TEXT NOT NULL,
    document INTEGER NOT NULL REFERENCES documents ON DELETE CASCADE,
    PRIMARY KEY (name, value, document)
) WITHOUT ROWID;
CREATE INDEX fields_of_document ON fields (document);

-- A chunk never changes and its id is never reused, so what is known of an id stays true.
CREATE TABLE chunks (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    document INTEGER NOT NULL REFERENCES documents ON DELETE CASCADE,
    heading TEXT,
    page INTEGER,
    text TEXT NOT NULL
);
CREATE INDEX chunks_of_document ON chunks (document, page, heading);

CREATE VIRTUAL TABLE words USING fts5 (
    text,
    content = '',
    contentless_delete = 1,
    tokenize = "porter unicode61 remove_diacritics 2 categories 'L* N* M* Co'"
);

-- `model` holds the digest of the weights, so vectors of two models are never compared.
CREATE TABLE vectors (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    chunk INTEGER NOT NULL REFERENCES chunks ON DELETE CASCADE,
    model TEXT NOT NULL,
    vector BLOB NOT NULL,                -- Little-endian float32, of length 1.
    UNIQUE (chunk, model)
);

CREATE TABLE totals (chunks INTEGER NOT NULL, removed INTEGER NOT NULL);
INSERT INTO totals VALUES (0, 0);

CREATE TRIGGER chunk_added AFTER INSERT ON chunks BEGIN
    UPDATE totals SET chunks = chunks + 1;
END;
CREATE TRIGGER chunk_removed AFTER DELETE ON chunks BEGIN
    DELETE FROM words WHERE rowid = old.id;
    UPDATE totals SET chunks = chunks - 1, removed = removed + 1;
END;

PRAGMA user_version = 1;
