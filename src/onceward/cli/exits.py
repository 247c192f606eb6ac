"""How a command ends."""

from enum import IntEnum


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
