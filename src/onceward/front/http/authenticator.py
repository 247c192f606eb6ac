"""Tells who a request is from, and tells a client without a good token where to get one."""

import time
from collections.abc import Awaitable, Callable, Mapping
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
        self.is_on = False
        self.prepare(settings)()

    def prepare(self, settings: Settings) -> Callable[[], None]:
        bearer = self._bearer  # It keeps the issuer's keys, and follows the file of tokens itself.
        if settings.auth != (bearer and bearer.auth):
            bearer = _Bearer(settings.auth) if settings.auth else None

        def apply() -> None:
            self._bearer, self.is_on = bearer, bearer is not None

        return apply

    def check(self, headers: Mapping[str, str], resource: str) -> Caller | Awaitable[Caller]:
        """Who calls, or a check to await if that needs the issuer's keys.

        Raises HttpError, with its challenge. While it is off, everyone is the local user.
        """
        if self._bearer is None:
            return LOCAL_USER
        return self._bearer.check(headers.get("authorization", ""), resource)

    async def caller(self, headers: Mapping[str, str], resource: str = "/mcp") -> Caller:
        found = self.check(headers, resource)
        return found if isinstance(found, Caller) else await found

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

    def check(self, authorization: str, resource: str) -> Caller | Awaitable[Caller]:
        scheme, _, token = authorization.partition(" ")
        if scheme.lower() != "bearer" or not (token := token.strip()):
            raise self._refusal(401, None, "Send a token, as Authorization: Bearer TOKEN", resource)
        try:
            if self._static and not (self._issuer and "." in token):  # Ours have no dot.
                return self._caller_at(resource, self._static.grant(token))
            assert self._issuer is not None
            if grant := self._issuer.remembered(token):
                return self._caller_at(resource, grant)
        except (BadToken, CannotCheck) as fault:
            raise self._refusal_for(fault, resource) from None
        return self._verify(self._issuer, token, resource)

    async def _verify(self, issuer: "Issuer", token: str, resource: str) -> Caller:
        try:
            return self._caller_at(resource, await issuer.verify(token))
        except (BadToken, CannotCheck) as fault:
            raise self._refusal_for(fault, resource) from None

    def _caller_at(self, resource: str, grant: Grant) -> Caller:
        caller = grant.caller
        if grant.expires_at <= time.time():
            raise BadToken("The token has expired")
        if grant.audience is not None and grant.audience.isdisjoint(self._whole):
            if self._url + quote(resource) not in grant.audience:
                raise BadToken("The token is meant for another audience")
            server = resource.removeprefix("/servers/").rpartition("/")[0]
            caller = structs.replace(caller, server=server or None)
        if missing := self._required - caller.scopes:
            cause = f"The token lacks a scope that is required: {' '.join(sorted(missing))}"
            raise self._refusal(403, "insufficient_scope", cause, resource)
        return caller

    def _refusal_for(self, fault: BadToken | CannotCheck, resource: str) -> HttpError:
        if isinstance(fault, BadToken):
            return self._refusal(401, "invalid_token", str(fault), resource)
        return HttpError(503, str(fault), jsonrpc.INTERNAL_ERROR, headers=[(b"retry-after", b"5")])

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
