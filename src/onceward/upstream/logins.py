"""The OAuth logins of remote servers, in owner-only files that every node shares.

All that changes a login blocks, and holds its lock. Run it on a thread, where no cancellation can
come between the issuer's answer and the file: a refresh token often works only once.
"""

import asyncio
import contextlib
import hashlib
import os
import re
import shlex
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Literal
from urllib.parse import quote

import msgspec
from msgspec import Struct, structs
from yarl import URL

from onceward.config import ServerSettings
from onceward.core.text import masked, one_line
from onceward.upstream.http_client import UnusableProxy, httpx_options

if TYPE_CHECKING:
    import httpx2

ISSUER_TIMEOUT = 15.0
_FINAL_ERRORS = ("invalid_grant", "invalid_client", "unauthorized_client")


class LoginError(Exception):
    """The text names the cause, and holds no secret."""


class IssuerFailed(LoginError):
    """Nothing is wrong with the login, and asking later may work."""


class Registration(Struct, frozen=True, kw_only=True):
    """Who we are to the issuer, and where it is asked."""

    client_id: str
    client_secret: str | None = None
    auth_method: str | None = None
    token_endpoint: str
    revocation_endpoint: str | None = None
    resource: str | None = None


class Grant(Struct, frozen=True):
    """An issuer's answer."""

    access_token: str
    refresh_token: str | None = None
    expires_in: float | None = None

    def __post_init__(self) -> None:
        if not (self.access_token.isascii() and self.access_token.isprintable()):
            raise ValueError("its token cannot be sent in a header")


class Login(Struct, frozen=True, kw_only=True):
    format: Literal[1] = 1
    registration: Registration
    grant: Grant
    granted_at: float
    scope: str | None = None  # What was asked for or granted. Older files do not say.

    def is_due(self, now: float) -> bool:
        """Whether to refresh it. That is done early, so that no token expires in transit."""
        life = self.grant.expires_in
        return life is not None and now >= self.granted_at + life - min(life / 10, 60)

    def has_expired(self, now: float) -> bool:
        return self.grant.expires_in is not None and now >= self.granted_at + self.grant.expires_in


def folder() -> Path:
    """Not under XDG_STATE_HOME: clients do not pass that on, and would miss a shell's login."""
    home = Path(os.path.expanduser("~"))  # noqa: PTH111 (Path.home raises where there is none.)
    if sys.platform == "win32":
        return Path(os.environ.get("LOCALAPPDATA") or home, "onceward", "logins")
    state = "Library/Application Support" if sys.platform == "darwin" else ".local/state"
    return home / state / "onceward" / "logins"


class LoginFile:
    """A login belongs to a URL, so a token goes nowhere else, whatever the server is called."""

    def __init__(self, url: str) -> None:
        parts = URL(url)
        same = f"{parts.origin()}{parts.raw_path.rstrip('/')}?{parts.raw_query_string}"
        self.path = folder() / f"{hashlib.sha256(same.encode()).hexdigest()[:32]}.json"

    def read(self) -> Login | None:
        try:
            return msgspec.json.decode(self.path.read_bytes(), type=Login)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as fault:
            raise LoginError(f"{self.path} cannot be read: {fault.strerror}") from None
        except msgspec.DecodeError:
            raise LoginError(f"{self.path} is damaged, or from a newer Onceward") from None

    def save(self, login: Login) -> None:
        with self._locked():
            self._write(login)

    def refresh(self, spent: Login) -> Login | None:
        """Returns the login that replaces `spent`.

        A refresh token often works only once. So the file is read again under its lock: if another
        node has refreshed it meanwhile, that login is used and the issuer is not asked.
        """
        with self._locked():
            login = self.read()
            if login is None or (login != spent and not login.is_due(time.time())):
                return login
            registration, token = login.registration, login.grant.refresh_token
            if token is None:
                raise LoginError("its login has ended")
            form = {"grant_type": "refresh_token", "refresh_token": token}
            form |= {"resource": registration.resource} if registration.resource else {}
            asked_at = time.time()
            response = _post(registration, registration.token_endpoint, form)
            if (error := _error_in(response)) in _FINAL_ERRORS:  # No node need ask again.
                grant = structs.replace(login.grant, refresh_token=None)
                self._write(structs.replace(login, grant=grant))
                raise LoginError(f"its login has ended ({error})")
            grant = _grant_in(response)
            grant = structs.replace(grant, refresh_token=grant.refresh_token or token)
            login = structs.replace(login, grant=grant, granted_at=asked_at)
            self._write(login)
            return login

    def remove(self) -> Login | None:
        """Gives what was removed, if it could be read."""
        with self._locked():
            try:
                return self.read()
            except LoginError:
                return None
            finally:
                self.path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        import filelock

        try:
            self.path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.path.parent.mkdir(mode=0o700, exist_ok=True)
            lock = self.path.with_suffix(".lock")
            with filelock.FileLock(lock, timeout=2 * ISSUER_TIMEOUT, mode=0o600):
                yield
        except filelock.Timeout:
            raise LoginError(f"another process keeps {self.path} locked") from None
        except OSError as fault:
            raise LoginError(f"{self.path} cannot be written: {fault.strerror}") from None

    def _write(self, login: Login) -> None:
        descriptor, draft = tempfile.mkstemp(dir=self.path.parent)  # Owner-only from the start.
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(msgspec.json.encode(login))
                file.flush()
                os.fsync(descriptor)
            Path(draft).replace(self.path)
        finally:
            Path(draft).unlink(missing_ok=True)


def revoke(login: Login) -> None:
    """Tells the issuer that the tokens are given up, if it offers a way (RFC 7009)."""
    if endpoint := login.registration.revocation_endpoint:
        token = login.grant.refresh_token or login.grant.access_token
        response = _post(login.registration, endpoint, {"token": token})
        if not response.is_success:
            raise LoginError(f"the issuer answered HTTP {response.status_code}")


def _post(registration: Registration, endpoint: str, form: dict[str, str]) -> "httpx2.Response":
    import httpx2

    form, basic = {**form, "client_id": registration.client_id}, None
    if (secret := registration.client_secret) and registration.auth_method == "client_secret_basic":
        basic = quote(registration.client_id, safe=""), quote(secret, safe="")
    elif secret and registration.auth_method == "client_secret_post":
        form["client_secret"] = secret
    try:
        with httpx2.Client(auth=basic, timeout=ISSUER_TIMEOUT, **httpx_options(endpoint)) as http:
            return http.post(endpoint, data=form, headers={"Accept": "application/json"})
    except (httpx2.HTTPError, UnusableProxy) as fault:
        cause = one_line(str(fault)) or type(fault).__name__
        raise IssuerFailed(f"the issuer of its login cannot be reached: {cause}") from None


def _error_in(response: "httpx2.Response") -> object:
    with contextlib.suppress(msgspec.DecodeError):
        return msgspec.json.decode(response.content, type=dict).get("error")
    return None


def _grant_in(response: "httpx2.Response") -> Grant:
    if not response.is_success:
        raise IssuerFailed(f"the issuer of its login answered HTTP {response.status_code}")
    try:  # Some issuers give `expires_in` as a string.
        return msgspec.json.decode(response.content, type=Grant, strict=False)
    except msgspec.DecodeError:
        raise IssuerFailed("the issuer of its login answered with no usable token") from None


def has_own_credentials(settings: ServerSettings) -> bool:
    """Whether the settings carry credentials. If so, a stored login is not used."""
    names = {name.lower() for name in settings.headers}
    return "authorization" in names or URL(settings.url or "").user is not None


def login_command(settings: ServerSettings, *flags: str) -> str:
    """The command that logs in. It names the URL, which works anywhere, unless that is secret."""
    url = settings.url or ""
    server = url if masked(url, settings.secrets) == url else settings.name
    return shlex.join(["onceward", "login", server, *flags])


def step_up_command(settings: ServerSettings, scope: str) -> str:
    """The command that adds a scope. It names the login's own too, as it will ask for them."""
    login = stored_login(settings)
    return login_command(settings, "--scope", joined_scopes(login.scope if login else None, scope))


def stored_login(settings: ServerSettings) -> Login | None:
    """None also if it cannot be read, since a new login replaces such a file."""
    try:
        return LoginFile(settings.url or "").read()
    except LoginError:
        return None


def joined_scopes(*scopes: str | None) -> str:
    return " ".join(dict.fromkeys(" ".join(filter(None, scopes)).split()))


def missing_scope(challenge: str) -> str | None:
    """The scope that a WWW-Authenticate header says our token lacks."""
    wanted = re.search(r'\bscope=(?:"([ !#-~]{1,500})"|([!#-+\--~]{1,500}))', challenge)
    return (wanted[1] or wanted[2]) if wanted and "insufficient_scope" in challenge else None


class Bearer:
    """Keeps the token of one server's login fresh, for the requests of one transport."""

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
        """Stops refreshing a login: a server that refuses a fresh token would refuse the next."""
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
