-- Nodes of format 1 may still be running, so this only adds, and no row is rewritten. Their SQL
-- must keep working: `nodes` and `history` get no column, since they insert there by position.

-- The steady clock by which an operation's times are measured. core/operation.py describes them.
ALTER TABLE operations ADD COLUMN clock TEXT;
ALTER TABLE operations ADD COLUMN clock_offset REAL NOT NULL DEFAULT 0;

-- It joined its locks' queues after it was admitted, so later operations may have gone before it.
ALTER TABLE operations ADD COLUMN joined_late BOOLEAN NOT NULL DEFAULT FALSE;
CREATE INDEX late_joiners ON operations (position) WHERE joined_late;

-- The two usual entries of a history, in place of rows in `history`. Each pair is set only once,
-- so a later change by a node of either format leaves the entry as it was.
ALTER TABLE operations ADD COLUMN sent_at REAL;
ALTER TABLE operations ADD COLUMN sent_by TEXT;
ALTER TABLE operations ADD COLUMN answered_at REAL;
ALTER TABLE operations ADD COLUMN answered_by TEXT;

CREATE VIEW all_history AS
SELECT operation, version, at, state, actor, reason, began, ended, conflict FROM history
UNION ALL
SELECT id, CAST(1 AS INTEGER), sent_at, 'running', 'node ' || sent_by, 'Admitted and sent',
       CAST(1 AS INTEGER), NULL, FALSE
FROM operations WHERE sent_at IS NOT NULL
UNION ALL
SELECT id, CAST(2 AS INTEGER), answered_at, 'succeeded', 'node ' || answered_by,
       'The server answered', NULL, 'answered', FALSE
FROM operations WHERE answered_at IS NOT NULL;

-- Small payloads, in place of rows in `payloads`.
ALTER TABLE operations ADD COLUMN inline_arguments BLOB;
ALTER TABLE operations ADD COLUMN inline_result BLOB;

-- A node of format 1 that reopens a key does not see its inline arguments, and stores them again.
CREATE VIEW all_payloads AS
SELECT operation, kind, part, body FROM payloads
UNION ALL
SELECT id, 'arguments', CAST(0 AS INTEGER), inline_arguments
FROM operations WHERE inline_arguments IS NOT NULL
AND (SELECT 1 FROM payloads WHERE operation = id AND kind = 'arguments' AND part = 0) IS NULL
UNION ALL
SELECT id, 'result', CAST(0 AS INTEGER), inline_result
FROM operations WHERE inline_result IS NOT NULL;

-- Its tool has `effect = "session"`, which a node of format 1 could not read in `effect`.
ALTER TABLE operations ADD COLUMN is_session BOOLEAN NOT NULL DEFAULT FALSE;

-- Who made a call, and on whose account. core/operation.py describes them.
ALTER TABLE operations ADD COLUMN conversation TEXT;
ALTER TABLE operations ADD COLUMN credentials TEXT;
ALTER TABLE operations ADD COLUMN listener TEXT;
ALTER TABLE operations ADD COLUMN tool_use TEXT;
ALTER TABLE operations ADD COLUMN bare_key TEXT;
-- Its tool has `repeats = "confirm"`, so an identical write must find it even once it is delivered.
ALTER TABLE operations ADD COLUMN confirms_repeats BOOLEAN NOT NULL DEFAULT FALSE;
CREATE INDEX by_conversation ON operations (conversation, position) WHERE conversation IS NOT NULL;

-- A program's write that goes well is never in any of these.
-- The first also has what it takes to pass over an old answer without reading its row.
CREATE INDEX maybe_unheard
ON operations (principal, server, tool, state, clock, clock_offset, updated_at)
WHERE delivery = 'missed' OR lost_at IS NOT NULL;
CREATE INDEX awaited_by_listeners ON operations (courier)
WHERE listener IS NOT NULL AND delivery = 'awaited';
CREATE INDEX tool_uses ON operations (tool_use) WHERE tool_use IS NOT NULL;
CREATE INDEX confirming ON operations (likeness, position) WHERE confirms_repeats;

-- Who has been told what became of a write. core/holds.py describes the columns.
CREATE TABLE notices (
    operation   TEXT NOT NULL,
    listener    TEXT NOT NULL,
    carrier     TEXT NOT NULL,
    was_unknown BOOLEAN NOT NULL,
    held        TEXT,
    node        TEXT NOT NULL,
    clock       TEXT NOT NULL,
    uptime      REAL NOT NULL,
    delivery    TEXT NOT NULL,
    is_used     BOOLEAN NOT NULL,
    PRIMARY KEY (operation, listener, carrier, was_unknown)
) WITHOUT ROWID;
CREATE INDEX notices_by_carrier ON notices (carrier);

-- The format that each node knows. A node writes its row before it joins `nodes`. Triggers write
-- it for a node of format 1, and delete it when any node leaves.
CREATE TABLE node_formats (
    node   TEXT PRIMARY KEY,
    format INTEGER NOT NULL
) WITHOUT ROWID;
INSERT INTO node_formats SELECT id, 1 FROM nodes;

-- Who may decide it, and what it has spent. core/operation.py describes them.
ALTER TABLE operations ADD COLUMN approvers TEXT;
ALTER TABLE operations ADD COLUMN spent TEXT;

-- core/budgets.py describes an account, which is JSON. The other columns order a listing.
CREATE TABLE budgets (
    id       TEXT PRIMARY KEY,
    account  TEXT NOT NULL,
    used_at  REAL NOT NULL,
    is_short BOOLEAN NOT NULL
);

-- The events that people are notified of. ledger/alerts.py describes these two tables.
CREATE TABLE alerts (
    position INTEGER PRIMARY KEY,
    id       TEXT NOT NULL,
    type     TEXT NOT NULL,
    subject  TEXT NOT NULL,
    at       REAL NOT NULL,
    data     BLOB NOT NULL
);
CREATE INDEX alerts_by_type ON alerts (type, at);

CREATE TABLE hooks (
    id           TEXT PRIMARY KEY,
    label        TEXT NOT NULL,
    types        TEXT NOT NULL,
    cursor       INTEGER NOT NULL,
    dropped      INTEGER NOT NULL,
    failures     INTEGER NOT NULL,
    error        TEXT NOT NULL,
    next_at      REAL NOT NULL,
    owner        TEXT,
    leased_until REAL NOT NULL,
    seen_at      REAL NOT NULL
) WITHOUT ROWID;

CREATE INDEX unfinished_agent_runs ON agent_runs (owner) WHERE state != 'finished';

-- Each use of `onceward ledger erase`, without the text that it looked for.
CREATE TABLE erasures (
    at     REAL NOT NULL,
    actor  TEXT NOT NULL,
    counts TEXT NOT NULL
);

-- The write that an operation takes back.
ALTER TABLE operations ADD COLUMN undoes TEXT;
CREATE INDEX undos ON operations (undoes) WHERE undoes IS NOT NULL;

-- ledger/runs/plan_runs.py describes these.
ALTER TABLE plan_runs ADD COLUMN is_undo BOOLEAN NOT NULL DEFAULT FALSE;
ALTER TABLE plan_runs ADD COLUMN sleeps TEXT NOT NULL DEFAULT '{}';
