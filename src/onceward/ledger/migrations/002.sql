-- Nodes of format 1 may still be running, so this only adds, and gives every column a default.

-- The steady clock by which an operation's times are measured. core/operation.py describes them.
ALTER TABLE operations ADD COLUMN clock TEXT;
ALTER TABLE operations ADD COLUMN clock_offset REAL NOT NULL DEFAULT 0;

-- It joined its locks' queues after it was admitted, so later operations may have gone before it.
ALTER TABLE operations ADD COLUMN joined_late BOOLEAN NOT NULL DEFAULT FALSE;
CREATE INDEX late_joiners ON operations (position) WHERE joined_late;
