"""Onceward: an MCP gateway that makes a write happen at most once."""

__version__ = "0.1.0"

TYPE_CHECKING = False  # Type checkers know the name, and importing `typing` takes time.
if TYPE_CHECKING:
    from onceward.event_store import EventStore as EventStore
    from onceward.library.public import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        """Loads a name when it is first used. The SDK alone takes a second to import."""
        if name == "EventStore":
            from importlib.metadata import version

            from onceward.core.text import needs_new_sdk

            if refusal := needs_new_sdk("EventStore", version("mcp")):
                raise ImportError(refusal)
            from onceward.event_store import EventStore

            return EventStore
        # Python also asks here for modules that are not yet loaded.
        if name[:1].isupper() or name == "current_operation":
            from onceward.library import public

            if name in public.__all__:
                return getattr(public, name)
        raise AttributeError(f"module 'onceward' has no attribute {name!r}")
