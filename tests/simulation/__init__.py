"""A seeded simulation of the real gateway: only the clock, the disk and the server are made up.

PYTHONPATH=tests python -m simulation FIRST_SEED [COUNT]
"""
