"""A ledger as a whole: checked, copied, exported and imported.

No node takes part. Each job is one long transaction on a connection of its own, and streams its
rows, so memory does not grow with the ledger.
"""
