"""Which web pages may call: the checks of Host and Origin, and CORS."""

from functools import lru_cache
from urllib.parse import urlsplit

from onceward.config import Settings
from onceward.core.hosts import is_loopback
from onceward.front.http.exchange import HttpError, HttpExchange

# A wildcard holds, since no cookie is ever allowed: a page must bring its own token.
_EXPOSED = b"Mcp-Session-Id, WWW-Authenticate, Retry-After, *"
_VERBS = b"GET, HEAD, POST, PUT, PATCH, DELETE"


class Browsers:
    def __init__(self, settings: Settings, *, is_local: bool) -> None:
        self._origins = {origin.rstrip("/").lower() for origin in settings.allowed_origins}
        self._hosts = {host.lower() for host in settings.allowed_hosts}
        self._checks_host = is_local or bool(self._hosts)
        self._own_origin = settings.auth and settings.auth.public_url
        if self._own_origin:
            self._hosts.add(_host_of(self._own_origin))

    def check(self, exchange: HttpExchange, takes_any_host: bool) -> bool:
        """Keeps web pages out, even one whose name has been pointed at this machine.

        True for a preflight, in which an allowed page asks what it may send. That has no token.
        """
        host, origin = exchange.headers.get("host", "").lower(), exchange.headers.get("origin")
        name = _host_of(f"//{host}")
        checks_host = self._checks_host and not takes_any_host
        if checks_host and not (is_loopback(name) or {host, name} & self._hosts):
            raise HttpError(403, "This Host is not allowed. The setting is allowed_hosts")
        if origin is None:
            return False
        if origin.lower() in self._origins:
            exchange.response_headers += [
                (b"access-control-allow-origin", origin.encode()),
                (b"access-control-expose-headers", _EXPOSED),
                (b"vary", b"Origin"),
            ]
            return (
                exchange.verb == "OPTIONS" and "access-control-request-method" in exchange.headers
            )
        if not (origin.lower() == self._own_origin or is_loopback(_host_of(origin))):
            raise HttpError(403, "This Origin is not allowed. The setting is allowed_origins")
        return False

    async def answer_preflight(self, exchange: HttpExchange) -> None:
        # Any header may be asked for, since each tool names its own `Mcp-Param-*`.
        asked = exchange.headers.get("access-control-request-headers", "")
        exchange.response_headers += [
            (b"access-control-allow-methods", _VERBS),
            (b"access-control-allow-headers", asked.encode()),
            (b"access-control-max-age", b"600"),
        ]
        await exchange.reply(200)


@lru_cache(64)
def _host_of(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""
