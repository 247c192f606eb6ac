-- For both databases. postgres/dialect.py translates the types, which must be in capitals.
-- Times are seconds since 1970. Payloads are JSON text, exactly as it was on the wire.

CREATE TABLE secrets (
    name  TEXT PRIMARY KEY,
    value TEXT NOT NULL
) WITHOUT ROWID;

CREATE TABLE nodes (
    id         TEXT PRIMARY KEY,
    pid        INTEGER NOT NULL,
    role       TEXT NOT NULL,
    started_at REAL NOT NULL,
    servers    TEXT NOT NULL DEFAULT '{}'  -- Each server's health, by name.
) WITHOUT ROWID;

-- core/operation.py describes the columns.
CREATE TABLE operations (
    position    INTEGER PRIMARY KEY,  -- The order of admission.
    id          TEXT NOT NULL UNIQUE,
    principal   TEXT NOT NULL,
    server      TEXT NOT NULL,
    setup       TEXT NOT NULL,
    tool        TEXT NOT NULL,
    key         TEXT,
    source      TEXT,
    digest      TEXT NOT NULL,
    likeness    TEXT NOT NULL,
    redacted    BOOLEAN NOT NULL,
    created_at  REAL NOT NULL,
    keep_for    REAL NOT NULL,
    effect      TEXT NOT NULL,
    key_argument TEXT,
    definition  TEXT,
    locks       TEXT NOT NULL,
    after       TEXT NOT NULL,
    deadline_at REAL NOT NULL,
    state       TEXT NOT NULL,
    updated_at  REAL NOT NULL,
    owner       TEXT,
    run         TEXT,
    version     INTEGER NOT NULL,
    attempts    INTEGER NOT NULL,
    code        TEXT,
    detail      TEXT NOT NULL,
    pause       TEXT,
    approved    BOOLEAN NOT NULL,
    answered    BOOLEAN NOT NULL,
    lost_at     REAL,
    processes   TEXT NOT NULL,
    delivery    TEXT NOT NULL,
    courier     TEXT,
    claimed_at  REAL NOT NULL,
    stopped_by  TEXT,
    resume      TEXT,
    progress    TEXT,
    is_task     BOOLEAN NOT NULL,
    parent      TEXT,
    scopes      TEXT NOT NULL,
    repeats     INTEGER NOT NULL DEFAULT 0,  -- Calls that came again, and were not sent.
    repeated_at REAL,                        -- When the last of them came.
    CONSTRAINT doubt_is_never_aborted CHECK (state != 'aborted' OR lost_at IS NULL),
    CONSTRAINT only_open_work_is_owned CHECK (
        owner IS NULL OR state = 'running' OR state = 'queued' OR state = 'waiting'
    )
);
CREATE UNIQUE INDEX one_operation_per_key ON operations (principal, key) WHERE key IS NOT NULL;
-- The next two leave out the common case, so they stay small however large the ledger grows.
CREATE INDEX undelivered ON operations (likeness) WHERE delivery != 'done';
CREATE INDEX not_succeeded ON operations (state, position) WHERE state != 'succeeded';
CREATE INDEX tasks ON operations (principal, position) WHERE is_task;

-- Who changed what, and why. An entry with `began` opens an attempt, one with `ended` closes it.
CREATE TABLE history (
    operation TEXT NOT NULL,
    version   INTEGER NOT NULL,
    at        REAL NOT NULL,
    state     TEXT NOT NULL,
    actor     TEXT NOT NULL,
    reason    TEXT NOT NULL,
    began     INTEGER,
    ended     TEXT,
    conflict  BOOLEAN NOT NULL DEFAULT FALSE,
    PRIMARY KEY (operation, version)
) WITHOUT ROWID;

-- Apart from operations, so that they can be dropped for space while the keys stay.
CREATE TABLE payloads (
    position  INTEGER PRIMARY KEY,
    operation TEXT NOT NULL,
    kind      TEXT NOT NULL,  -- arguments, result, error, late result or late error
    part      INTEGER NOT NULL,
    body      BLOB NOT NULL,
    UNIQUE (operation, kind, part)
);

CREATE TABLE questions (
    operation    TEXT NOT NULL,
    round        INTEGER NOT NULL,
    token        TEXT NOT NULL UNIQUE,  -- Our own requestState.
    likeness     TEXT NOT NULL,
    server_state TEXT,                  -- A digest of the server's requestState.
    pause        TEXT NOT NULL,
    body         BLOB NOT NULL,
    responses    BLOB NOT NULL,
    is_open      BOOLEAN NOT NULL,
    PRIMARY KEY (operation, round)
);
CREATE INDEX questions_by_call ON questions (likeness);

-- The queue of every lock. An operation holds a lock when no entry before its own conflicts.
CREATE TABLE locks (
    position  INTEGER PRIMARY KEY,
    name      TEXT NOT NULL,
    operation TEXT NOT NULL,
    exclusive BOOLEAN NOT NULL,
    UNIQUE (operation, name)
);
CREATE INDEX lock_queue ON locks (name, position);
CREATE INDEX lock_writers ON locks (name, position) WHERE exclusive;

-- The declared locks of writes whose outcome is unknown.
CREATE TABLE fences (
    name      TEXT NOT NULL,
    operation TEXT NOT NULL,
    PRIMARY KEY (name, operation)
) WITHOUT ROWID;

-- What each commit touched, so that other nodes know whom to wake. Only the latest are kept.
CREATE TABLE signals (
    position INTEGER PRIMARY KEY,
    node     TEXT NOT NULL,
    topics   TEXT NOT NULL
);

CREATE TABLE sessions (
    id        TEXT PRIMARY KEY,
    principal TEXT NOT NULL,
    endpoint  TEXT NOT NULL,
    profile   BLOB NOT NULL,  -- What the client declared and asked for.
    seen_at   REAL NOT NULL
);

-- Cancels and responses that reached a node other than the one that awaits them.
CREATE TABLE mail (
    session TEXT NOT NULL,
    node    TEXT NOT NULL,
    at      REAL NOT NULL,
    body    BLOB NOT NULL
);
CREATE INDEX mail_by_session ON mail (session, at);

CREATE TABLE streams (
    id         TEXT PRIMARY KEY,
    session    TEXT NOT NULL,
    owner      TEXT,
    request    BLOB,               -- The requests that it answers: id, method and progress token.
    operation  TEXT,
    last       INTEGER NOT NULL DEFAULT 0,
    lost       INTEGER NOT NULL DEFAULT 0,  -- No cursor before this event can be resumed.
    events     INTEGER NOT NULL DEFAULT 0,
    size       INTEGER NOT NULL DEFAULT 0,
    finished   BOOLEAN NOT NULL DEFAULT FALSE,
    updated_at REAL NOT NULL
);
CREATE INDEX streams_by_session ON streams (session);
CREATE INDEX streams_by_age ON streams (updated_at);

CREATE TABLE events (
    stream TEXT NOT NULL,
    number INTEGER NOT NULL,
    kind   TEXT NOT NULL,  -- progress, message or answer
    at     REAL NOT NULL,
    body   BLOB NOT NULL,
    change TEXT,           -- The change that added it, if that may be handed in again.
    PRIMARY KEY (stream, number)
);

-- core/agent_run.py describes the columns of the next three.
CREATE TABLE agent_runs (
    id         TEXT PRIMARY KEY,
    principal  TEXT NOT NULL,
    key        TEXT,
    goal       TEXT NOT NULL,
    created_at REAL NOT NULL,
    keep_for   REAL NOT NULL,
    state      TEXT NOT NULL,
    updated_at REAL NOT NULL,
    detail     TEXT NOT NULL,
    owner      TEXT,
    seconds    REAL NOT NULL,
    options    TEXT,
    CONSTRAINT one_agent_run_per_key UNIQUE (principal, key)
);
CREATE INDEX finished_agent_runs ON agent_runs ((updated_at + keep_for)) WHERE state = 'finished';

CREATE TABLE agent_turns (
    run    TEXT NOT NULL,
    turn   INTEGER NOT NULL,
    at     REAL NOT NULL,
    text   TEXT NOT NULL,
    tokens INTEGER NOT NULL,
    memo   TEXT NOT NULL,
    PRIMARY KEY (run, turn)
);

CREATE TABLE agent_calls (
    run       TEXT NOT NULL,
    turn      INTEGER NOT NULL,
    number    INTEGER NOT NULL,
    id        TEXT NOT NULL,
    tool      TEXT NOT NULL,
    arguments TEXT NOT NULL,
    redacted  BOOLEAN NOT NULL,
    result    TEXT,  -- Null while the call is due.
    is_error  BOOLEAN NOT NULL,
    PRIMARY KEY (run, turn, number)
);

-- ledger/plan_runs.py describes the columns. What each step did is in its operations.
CREATE TABLE plan_runs (
    position     INTEGER PRIMARY KEY,
    id           TEXT NOT NULL UNIQUE,
    principal    TEXT NOT NULL,
    scopes       TEXT NOT NULL,
    key          TEXT,
    name         TEXT NOT NULL,
    digest       TEXT NOT NULL,
    is_whole     BOOLEAN NOT NULL,
    is_amendable BOOLEAN NOT NULL,
    created_at   REAL NOT NULL,
    updated_at   REAL NOT NULL,
    keep_for     REAL NOT NULL,
    state        TEXT NOT NULL,
    revision     INTEGER NOT NULL,
    owner        TEXT,
    has_locks    BOOLEAN NOT NULL,
    cause        TEXT,
    culprit      TEXT,
    is_cancelled BOOLEAN NOT NULL,
    pause        TEXT NOT NULL,
    blocker      TEXT,
    stuck        TEXT,
    locks        TEXT NOT NULL,
    tools        TEXT NOT NULL,
    inputs       TEXT NOT NULL,
    plan         TEXT NOT NULL,
    summary      TEXT,
    UNIQUE (principal, key)
);
CREATE INDEX open_plan_runs ON plan_runs (owner) WHERE state IN ('running', 'undoing', 'paused');

-- What no operation shows: that a step is about to start, or what a person said of its undo.
CREATE TABLE plan_steps (
    run          TEXT NOT NULL,
    step         TEXT NOT NULL,
    undo_retries INTEGER NOT NULL DEFAULT 0,
    undo_skipped BOOLEAN NOT NULL DEFAULT FALSE,
    PRIMARY KEY (run, step)
) WITHOUT ROWID;
