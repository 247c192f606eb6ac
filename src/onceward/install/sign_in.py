"""Whether a remote entry relies on its client's sign-in, which wrapping would lose."""

import re
import time
from urllib.parse import SplitResult, urlsplit

from onceward.config.clients.entries import Entry
from onceward.config.clients.source import dig
from onceward.core.hosts import is_loopback
from onceward.install.starting import LeftAlone
from onceward.upstream.logins import LoginError, LoginFile

_CREDENTIAL = r"(?i)auth|token|key|secret|passw|cookie"
_LOOK_TIMEOUT = 2.0


class NeedsLogin(LeftAlone):
    """The entry can be wrapped once Onceward has a login of its own."""


def check(entry: Entry) -> None:
    """Raises LeftAlone, or NeedsLogin if a login would help. Its variables have been filled in."""
    url = entry.url or ""
    try:
        parts = urlsplit(url)
        is_known = bool(parts.hostname) and parts.port != 0 and not re.search(r"\{.*\}", url)
    except ValueError:
        if not re.search(r"\{.*\}", url):
            raise LeftAlone("its URL is not valid") from None
        parts, is_known = urlsplit(""), False
    if (sign := _sign_of_sign_in(entry, parts)) is None or (is_known and _has_login(url)):
        return
    cause = f"{sign}, and the client's sign-in would be lost"
    if not is_known:
        raise LeftAlone(f"{cause}; to log in, first set the variables in its URL")
    raise NeedsLogin(f"{cause}; `onceward install --login` logs in and wraps it")


def scope_of(entry: Entry) -> str | None:
    """What the client was told to ask for."""
    places = (("scopes",), ("oauth", "scopes"), ("oauth", "scope"), ("auth", "scopes"))
    scope = next(filter(None, (dig(entry.fields, place) for place in places)), None)
    words = " ".join(map(str, scope)) if isinstance(scope, list) else scope
    return words if isinstance(words, str) and re.fullmatch(r"[ !#-~]+", words) else None


def _sign_of_sign_in(entry: Entry, parts: SplitResult) -> str | None:
    fields = entry.fields
    if parts.username or "authorization" in map(str.lower, entry.headers):
        return None  # These win over any login.
    for key in entry.form.sign_in:
        if fields.get(key) or fields.get(key) == {}:
            return f"only {entry.file.title} can act on its `{key}`"
    names = " ".join([*entry.headers, *re.findall(r"([^&=]+)=", parts.query)])
    if fields.get("oauth") is False or re.search(_CREDENTIAL, names):
        return None
    if is_loopback(parts.hostname or ""):
        return "it asks for OAuth" if _names_issuer(parts) else None
    return "it has no token of its own"


def _has_login(url: str) -> bool:
    try:
        login = LoginFile(url).read()
    except (LoginError, ValueError):
        return False
    return bool(login and (login.grant.refresh_token or not login.has_expired(time.time())))


def _names_issuer(parts: SplitResult) -> bool:
    """Reads a local server's OAuth metadata. Nobody has agreed yet, so nothing else is asked."""
    import httpx2

    resource = f"{parts.scheme}://{parts.netloc}/.well-known/oauth-protected-resource"
    try:
        with httpx2.Client(timeout=_LOOK_TIMEOUT, trust_env=False) as http:
            for url in dict.fromkeys([resource + parts.path.rstrip("/"), resource]):
                with http.stream("GET", url) as answer:
                    is_json = "json" in answer.headers.get("Content-Type", "")
                    if is_json and b'"authorization_servers"' in next(answer.iter_bytes(8192), b""):
                        return True
    except (httpx2.HTTPError, httpx2.InvalidURL):
        pass  # A server that is down is taken to be open, as most local ones are.
    return False
