"""Reads the configuration into typed settings."""

from onceward.config.errors import ConfigError
from onceward.config.loading import load, load_wrapped
from onceward.config.locations import ledger_location
from onceward.config.settings import ServerSettings, Settings

__all__ = ["ConfigError", "ServerSettings", "Settings", "ledger_location", "load", "load_wrapped"]
