"""Onceward: an MCP gateway that makes a write happen at most once."""

__version__ = "0.1.0"
