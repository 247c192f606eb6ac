"""What comes of checking a token."""

from msgspec import Struct

from onceward.config.settings import Auth
from onceward.core.callers import Caller


class Grant(Struct, frozen=True):
    caller: Caller
    expires_at: float
    audience: frozenset[str] | None = None  # None is this gateway, whatever it is called.


class BadToken(Exception):
    """The text says why. It quotes nothing from the token, and so can stand in a header."""


class CannotCheck(Exception):
    """The token may well be good, so its client should keep it and try again."""


def caller_for(auth: Auth, principal: str, scopes: frozenset[str], *, is_operator: bool) -> Caller:
    is_named = principal in auth.operators or auth.operator_scope in scopes
    return Caller(principal, scopes, is_operator or is_named)
