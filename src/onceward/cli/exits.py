"""How a command ends."""

from enum import IntEnum

from onceward.core.text import needs_new_sdk


class Exit(IntEnum):
    OK = 0
    FAILURE = 1
    USAGE = 2
    NEEDS_DECISION = 3


class Failure(Exception):
    """Ends the command with one line on stderr."""

    def __init__(self, message: str, status: Exit = Exit.FAILURE) -> None:
        super().__init__(message)
        self.status = status


def require_new_sdk(subject: str) -> None:
    from importlib.metadata import version

    if refusal := needs_new_sdk(subject, version("mcp")):
        raise Failure(refusal, Exit.USAGE)
