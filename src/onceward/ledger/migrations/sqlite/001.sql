CREATE TRIGGER prune_signals AFTER INSERT ON signals WHEN NEW.position % 100 = 0 BEGIN
    DELETE FROM signals WHERE position <= NEW.position - 2000;
END;
