"""A web page on the ledger: what needs a person, and what ran."""
