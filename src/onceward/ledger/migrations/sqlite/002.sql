-- A node of format 1 would not recognise the retry of a write with an abridged digest. None is
-- written while such a node is on record, and here none gets on record while a retry may come.
CREATE TRIGGER refuse_old_node AFTER INSERT ON nodes
WHEN NEW.id NOT IN (SELECT node FROM node_formats) AND EXISTS (
    SELECT 1 FROM operations WHERE delivery != 'done' AND likeness > 'e-' AND likeness < 'e.'
) BEGIN
    SELECT RAISE(ABORT, 'it holds a write that this release could repeat. Upgrade this node');
END;
