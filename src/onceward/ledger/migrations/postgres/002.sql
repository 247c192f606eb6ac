-- A node of format 1 would not recognise the retry of a write with an abridged digest. None is
-- written while such a node is on record, and here none gets on record while a retry may come.
CREATE FUNCTION track_node() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF TG_OP = 'DELETE' THEN
        DELETE FROM onceward.node_formats WHERE node = OLD.id;
    ELSIF NEW.id NOT IN (SELECT node FROM onceward.node_formats) THEN
        PERFORM FROM onceward.operations
        WHERE delivery != 'done' AND likeness > 'e-' AND likeness < 'e.';
        IF FOUND THEN
            RAISE 'it holds a write that this release could repeat. Upgrade this node';
        END IF;
        INSERT INTO onceward.node_formats VALUES (NEW.id, 1);
    END IF;
    RETURN NULL;
END $$;
CREATE TRIGGER track_node AFTER INSERT OR DELETE ON nodes FOR EACH ROW EXECUTE FUNCTION track_node();
