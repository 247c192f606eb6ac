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
            from onceward.event_store import EventStore

            return EventStore
        if name[:1].isupper():  # Python also asks here for modules that are not yet loaded.
            from onceward.library import public

            if name in public.__all__:
                return getattr(public, name)
        raise AttributeError(f"module 'onceward' has no attribute {name!r}")
