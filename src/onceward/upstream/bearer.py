"""Keeps the token of one server's login fresh, for the requests of one transport."""

import asyncio
import re
import shlex
import time

from yarl import URL

from onceward.config import ServerSettings
from onceward.core.text import masked
from onceward.upstream.logins import Login, LoginError, LoginFile


def has_own_credentials(settings: ServerSettings) -> bool:
    """Whether the settings carry credentials. If so, a stored login is not used."""
    names = {name.lower() for name in settings.headers}
    return "authorization" in names or URL(settings.url or "").user is not None


def login_command(settings: ServerSettings, *flags: str) -> str:
    """The command that logs in. It names the URL, which needs no configuration, unless that is
    secret.
    """
    url = settings.url or ""
    server = url if masked(url, settings.secrets) == url else settings.name
    return shlex.join(["onceward", "login", server, *flags])


def missing_scope(challenge: str) -> str | None:
    """The scope that a WWW-Authenticate header says our token lacks."""
    wanted = re.search(r'\bscope="([ !#-~]{1,500})"', challenge)
    return wanted[1] if wanted and "insufficient_scope" in challenge else None


class Bearer:
    def __init__(self, url: str) -> None:
        self._file = LoginFile(url)
        self._is_used = self._file.path.is_file()  # If not, the disk is left alone until a 401.
        self._refreshing: asyncio.Task[Login | LoginError | None] | None = None
        self._rejected: Login | None = None

    async def current(self) -> Login | None:
        """Raises LoginError. It is read each time, so that a logout holds at once."""
        login = self._file.read() if self._is_used else None
        if login is None or not login.is_due(time.time()):
            return login
        try:
            return await self._refresh(login)
        except LoginError:
            if login.has_expired(time.time()):
                raise
            return login

    async def replace(self, refused: Login | None) -> Login | None:
        """A login to try in place of the one that got a 401, or None. Raises LoginError."""
        login = self._file.read()
        self._is_used = login is not None
        if login is None or login != refused:
            return await self.current()
        return None if login == self._rejected else await self._refresh(login)

    def give_up_on(self, login: Login) -> None:
        """The server refused a fresh token. It would refuse the next, so this login is not
        refreshed again.
        """
        self._rejected = login

    async def _refresh(self, spent: Login) -> Login | None:
        def refresh() -> Login | LoginError | None:
            try:
                return self._file.refresh(spent)
            except LoginError as fault:  # Returned, since nobody may be left to await the task.
                return fault

        if self._refreshing is None or self._refreshing.done():
            self._refreshing = asyncio.create_task(asyncio.to_thread(refresh))
        outcome = await asyncio.shield(self._refreshing)
        if isinstance(outcome, LoginError):
            raise outcome
        return outcome
