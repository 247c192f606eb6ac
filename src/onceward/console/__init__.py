"""A web page on the ledger: what needs a person, and what ran."""

from onceward.console.app import Console
from onceward.console.viewer import Authorize, Viewer

__all__ = ["Authorize", "Console", "Viewer"]
