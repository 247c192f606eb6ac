"""Who may use the console, and how a request is refused."""

import secrets
from collections.abc import Awaitable, Callable

from msgspec import Struct

from onceward.core.callers import Caller
from onceward.ledger import Ledger


class Request(Struct, frozen=True):
    ledger: Ledger
    viewer: Caller
    subject: str  # The id in the path.
    query: dict[str, str]
    body: bytes
    flags: str  # What a command needs at its end to find this ledger.


class Rejected(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Missing(Rejected):
    """It does not exist, or is someone else's. The two must look the same."""

    def __init__(self, kind: str) -> None:
        super().__init__(404, f"No {kind} has this id. It may have passed its retention")


# Turns a bearer token into its holder, or raises Rejected.
Authorize = Callable[[str], Awaitable[Caller]]


def only(token: str, user: str) -> Authorize:
    """Lets in whoever holds the console's own token, as an operator of this name."""

    async def authorize(given: str) -> Caller:
        if not secrets.compare_digest(given.encode(), token.encode()):
            raise Rejected(401, "That token was not accepted. Each start makes a new one")
        return Caller(user, is_operator=True, has_ledger=True)

    return authorize
