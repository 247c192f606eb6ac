"""Who calls, and whose work they may see."""

import re
from fnmatch import fnmatchcase

from msgspec import Struct


class Caller(Struct, frozen=True):
    """A principal, with what the token of one request grants it."""

    principal: str
    scopes: frozenset[str] = frozenset()
    is_operator: bool = False
    server: str | None = None  # Set if the token was issued for one server's endpoint.
    has_ledger: bool = False  # It can open the ledger, so no rule could keep it from deciding.

    @classmethod
    def recalled(cls, principal: str, scopes: str) -> "Caller":
        """Rebuilds the caller of stored work, for the node that resumes it."""
        return cls(principal, frozenset(scopes.split()))

    @property
    def scope_text(self) -> str:
        return " ".join(sorted(self.scopes))

    @property
    def is_local(self) -> bool:
        return self.principal == LOCAL_USER.principal

    @property
    def confined_to(self) -> str | None:
        """The principal whose work it may see and settle. None is everyone's."""
        return None if self.is_operator else self.principal

    def sees(self, principal: str) -> bool:
        return self.confined_to in (None, principal)

    def reaches(self, server: str) -> bool:
        return self.server in (None, server)

    def matches(self, principal: str, scope: str | None) -> bool:
        """`principal` may be a glob."""
        is_named = principal == self.principal or fnmatchcase(self.principal, principal)
        return is_named and (scope is None or scope in self.scopes)

    def actor(self, role: str) -> str:
        """The name under which the history records its decision, in a role such as "the model"."""
        return role if self.is_local else f"{self.principal} ({role})"


# Every caller who is not authenticated. No token can name this principal.
LOCAL_USER = Caller("local")
LEDGER_OWNER = Caller("local", is_operator=True, has_ledger=True)  # As the command line sees it.


def is_principal(name: object) -> bool:
    """Whether a token may carry this name."""
    is_text = isinstance(name, str) and 0 < len(name) <= 255 and name.isprintable()
    return is_text and name != LOCAL_USER.principal


def is_scope(name: str) -> bool:
    """As OAuth has it: visible ASCII, but no quote or backslash."""
    return re.fullmatch(r"[!#-\[\]-~]+", name) is not None
