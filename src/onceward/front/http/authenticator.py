"""Tells who a request is from."""

from collections.abc import Mapping

from onceward.config import Settings
from onceward.core.callers import LOCAL_USER, Caller


class Authenticator:
    def __init__(self, settings: Settings) -> None:
        self.is_on = False

    async def caller(self, headers: Mapping[str, str], resource: str = "/mcp") -> Caller:
        """Raises HttpError, with its challenge. While it is off, everyone is the local user."""
        return LOCAL_USER
