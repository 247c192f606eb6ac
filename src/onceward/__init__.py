"""Onceward: an MCP gateway that makes a write happen at most once."""

__version__ = "0.1.0"

TYPE_CHECKING = False  # Type checkers know the name, and importing `typing` takes time.
if TYPE_CHECKING:
    from onceward.event_store import EventStore as EventStore
else:

    def __getattr__(name: str) -> object:
        """The SDK takes a second to import, and the gateway never needs it."""
        if name != "EventStore":
            raise AttributeError(f"module 'onceward' has no attribute {name!r}")
        try:
            from onceward.event_store import EventStore
        except ModuleNotFoundError as fault:
            if (fault.name or "").partition(".")[0] != "mcp":
                raise
            raise ImportError("onceward.EventStore needs: pip install 'onceward[sdk]'") from None
        return EventStore
