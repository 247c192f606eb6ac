"""Runs operations: admit, wait, record, send, recover, answer. Every way in comes through here."""

from onceward.engine.call import Call, Outcome
from onceward.engine.engine import Engine
from onceward.engine.servers import Backend
from onceward.engine.waiter import Waiter

__all__ = ["Backend", "Call", "Engine", "Outcome", "Waiter"]
