"""Decisions: states, policy, the repeat guard and permission. No I/O and no clock."""
