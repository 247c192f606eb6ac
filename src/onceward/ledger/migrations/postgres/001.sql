CREATE TABLE format (version INTEGER NOT NULL);
INSERT INTO format VALUES (0);

-- A node loses its row to whoever takes it over, and gets a new one with its next commit.
CREATE TABLE leases (
    node       TEXT PRIMARY KEY,
    renewed_at TIMESTAMPTZ NOT NULL,
    duration   INTERVAL NOT NULL,
    is_pooled  BOOLEAN NOT NULL  -- If not, it holds an advisory lock while it is connected.
);
-- Nobody could renew while the database was down, so its start counts as a renewal.
CREATE VIEW live_nodes AS SELECT node FROM leases
WHERE greatest(renewed_at, pg_postmaster_start_time()) + duration > clock_timestamp();

-- A commit has one row of signals at most, so it notifies once, and only if it has company.
CREATE FUNCTION announce() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF NEW.position % 100 = 0 THEN
        DELETE FROM onceward.signals WHERE position <= NEW.position - 2000;
    END IF;
    IF EXISTS (SELECT 1 FROM onceward.leases WHERE node != NEW.node) THEN
        PERFORM pg_notify('onceward', NEW.node);
    END IF;
    RETURN NULL;
END $$;
CREATE TRIGGER announce AFTER INSERT ON signals FOR EACH ROW EXECUTE FUNCTION announce();
