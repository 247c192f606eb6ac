"""Who is looking, and what they may see."""

from collections.abc import Awaitable, Callable

from msgspec import Struct


class Viewer(Struct, frozen=True):
    name: str  # Their principal, and who the history says decided.
    is_operator: bool

    @property
    def principal(self) -> str | None:
        """Whose work they see. None is everyone's."""
        return None if self.is_operator else self.name

    def sees(self, principal: str) -> bool:
        return self.is_operator or principal == self.name


Authorize = Callable[[str], Awaitable[Viewer | None]]


class Missing(Exception):
    """It does not exist, or is someone else's. The two must look the same."""

    def __init__(self, kind: str) -> None:
        super().__init__(f"No {kind} has this id. It may have passed its retention")
