"""Runs operations: admit, wait, record, send, recover, answer. Every way in comes through here."""

from onceward.engine.call import Call, Outcome
from onceward.engine.engine import Engine
from onceward.engine.target import Target
from onceward.engine.watch import Watch

__all__ = ["Call", "Engine", "Outcome", "Target", "Watch"]
