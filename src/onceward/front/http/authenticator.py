"""Tells who a request is from, and tells a client without a good token where to get one."""

import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING
from urllib.parse import quote

from msgspec import structs

from onceward.config import Settings
from onceward.config.settings import Auth
from onceward.core.callers import LOCAL_USER, Caller
from onceward.front.auth.grants import BadToken, CannotCheck, Grant
from onceward.front.http.exchange import HttpError
from onceward.protocol import jsonrpc
from onceward.protocol.rawjson import encode

if TYPE_CHECKING:
    from onceward.front.auth.issuer import Issuer
    from onceward.front.auth.static import StaticTokens

METADATA = "/.well-known/oauth-protected-resource"


class Authenticator:
    """Raises ConfigError. A `resource` is the path of an endpoint, such as /servers/bank/mcp."""

    def __init__(self, settings: Settings) -> None:
        self._bearer: _Bearer | None = None
        self.prepare(settings)()

    @property
    def is_on(self) -> bool:
        return self._bearer is not None

    def prepare(self, settings: Settings) -> Callable[[], None]:
        bearer = self._bearer  # It keeps the issuer's keys, and follows the file of tokens itself.
        if settings.auth != (bearer and bearer.auth):
            bearer = _Bearer(settings.auth) if settings.auth else None

        def apply() -> None:
            self._bearer = bearer

        return apply

    async def caller(self, headers: Mapping[str, str], resource: str = "/mcp") -> Caller:
        """Raises HttpError, with its challenge. While it is off, everyone is the local user."""
        if self._bearer is None:
            return LOCAL_USER
        return await self._bearer.caller(headers.get("authorization", ""), resource)

    def metadata(self, resource: str) -> bytes | None:
        """The document of RFC 9728. None unless there is an issuer to send a client to."""
        return self._bearer.metadata(resource) if self._bearer else None


class _Bearer:
    def __init__(self, auth: Auth) -> None:
        self.auth, self._url = auth, auth.public_url or ""
        self._required = frozenset(auth.required_scopes)
        self._offered = list(dict.fromkeys([*auth.required_scopes, *auth.scopes]))
        self._whole = frozenset([self._url, f"{self._url}/", f"{self._url}/mcp", *auth.audience])
        self._static: StaticTokens | None = None
        self._issuer: Issuer | None = None
        if auth.tokens:
            from onceward.front.auth import static

            self._static = static.StaticTokens(auth, auth.tokens)
        if auth.issuer:
            from onceward.front.auth import issuer

            self._issuer = issuer.Issuer(auth, auth.issuer)

    async def caller(self, authorization: str, resource: str) -> Caller:
        scheme, _, token = authorization.partition(" ")
        if scheme.lower() != "bearer" or not (token := token.strip()):
            raise self._refusal(401, None, "Send a token, as Authorization: Bearer TOKEN", resource)
        try:
            caller = self._caller_at(resource, await self._grant(token))
        except BadToken as fault:
            raise self._refusal(401, "invalid_token", str(fault), resource) from None
        except CannotCheck as fault:
            later = [(b"retry-after", b"5")]
            raise HttpError(503, str(fault), jsonrpc.INTERNAL_ERROR, headers=later) from None
        if missing := self._required - caller.scopes:
            cause = f"The token lacks a scope that is required: {' '.join(sorted(missing))}"
            raise self._refusal(403, "insufficient_scope", cause, resource)
        return caller

    async def _grant(self, token: str) -> Grant:
        if self._static and not (self._issuer and "." in token):  # Ours have no dot.
            return self._static.grant(token)
        assert self._issuer is not None
        return await self._issuer.grant(token)

    def _caller_at(self, resource: str, grant: Grant) -> Caller:
        if grant.expires_at <= time.time():
            raise BadToken("The token has expired")
        if grant.audience is None or not grant.audience.isdisjoint(self._whole):
            return grant.caller
        if self._url + quote(resource) not in grant.audience:
            raise BadToken("The token is meant for another audience")
        server = resource.removeprefix("/servers/").rpartition("/")[0]
        return structs.replace(grant.caller, server=server or None)

    def _refusal(self, status: int, error: str | None, cause: str, resource: str) -> HttpError:
        parameters = {
            "realm": "onceward",
            "error": error,
            "error_description": error and cause,
            "scope": " ".join(self._offered),
            "resource_metadata": self.auth.issuer and self._url + METADATA + quote(resource),
        }
        challenge = ", ".join(f'{name}="{value}"' for name, value in parameters.items() if value)
        header = (b"www-authenticate", f"Bearer {challenge}".encode())
        return HttpError(status, cause, headers=[header])

    def metadata(self, resource: str) -> bytes | None:
        if self.auth.issuer is None:
            return None
        document = {
            "resource": self._url + quote(resource),
            "authorization_servers": [self.auth.issuer],
            "bearer_methods_supported": ["header"],
        }
        return encode(document | ({"scopes_supported": self._offered} if self._offered else {}))
