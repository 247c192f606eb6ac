"""Real gateways, servers and sockets under kills, freezes, cuts and a full disk. Linux only.

PYTHONPATH=tests python -m chaos --kills 1000 --writes 100000 [--seed S]

A seed fixes the writes and the order of the faults, but not their timing.
"""
