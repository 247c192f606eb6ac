"""`onceward demo`: one lost answer and one retry, without Onceward and with it."""
