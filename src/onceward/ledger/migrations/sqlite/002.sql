-- A node of format 1 would not recognise the retry of a write with an abridged digest. None is
-- written while such a node is on record, and here none gets on record while a retry may come.
CREATE TRIGGER node_joined AFTER INSERT ON nodes
WHEN NEW.id NOT IN (SELECT node FROM node_formats) BEGIN
    SELECT RAISE(ABORT, 'it holds a write that this release could repeat. Upgrade this node')
    FROM operations WHERE delivery != 'done' AND likeness > 'e-' AND likeness < 'e.';
    INSERT INTO node_formats VALUES (NEW.id, 1);
END;

CREATE TRIGGER node_left AFTER DELETE ON nodes BEGIN
    DELETE FROM node_formats WHERE node = OLD.id;
END;
