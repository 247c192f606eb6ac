-- A node of format 1 would not recognise the retry of a write with an abridged digest. None is
-- written while such a node is on record, and here none gets on record while a retry may come.
CREATE FUNCTION refuse_old_node() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF NEW.id NOT IN (SELECT node FROM onceward.node_formats) AND EXISTS (
        SELECT 1 FROM onceward.operations
        WHERE delivery != 'done' AND likeness > 'e-' AND likeness < 'e.'
    ) THEN
        RAISE 'it holds a write that this release could repeat. Upgrade this node';
    END IF;
    RETURN NULL;
END $$;
CREATE TRIGGER refuse_old_node AFTER INSERT ON nodes FOR EACH ROW EXECUTE FUNCTION refuse_old_node();
