"""OAuth access tokens in the form of a JWT, checked against their issuer's keys."""

import time
from typing import Any

import jwt

from onceward.config import token_file
from onceward.config.settings import Auth
from onceward.core.callers import is_principal, is_scope
from onceward.front.auth.grants import BadToken, Grant, caller_for
from onceward.front.auth.keys import Keys

# No "none", and no HMAC, with which anyone who has the public key could sign.
ALGORITHMS = [
    *(f"{kind}{bits}" for kind in ("RS", "PS", "ES") for bits in (256, 384, 512)),
    "EdDSA",
]
CLOCK_SKEW = 60  # How far the issuer's clock may be ahead. Expiry gets no such grace.
REMEMBER_FOR = 60.0  # Then the signature is checked again, for its key may have been withdrawn.
REMEMBERED = 10_000

_CAUSES: dict[type[Exception], str] = {
    jwt.ExpiredSignatureError: "The token has expired",
    jwt.ImmatureSignatureError: "The token is not valid yet",
    jwt.InvalidIssuerError: "The token is from another issuer",
    jwt.MissingRequiredClaimError: "The token must have the claims iss, aud and exp",
}


class Issuer:
    def __init__(self, auth: Auth, url: str) -> None:
        self._auth, self._url, self._keys = auth, url, Keys(url, auth.jwks_url)
        self._seen: dict[str, tuple[Grant, float]] = {}  # By the token's hash.

    def remembered(self, token: str) -> Grant | None:
        seen = self._seen.get(token_file.digest(token))
        return seen[0] if seen and time.monotonic() < seen[1] else None

    async def verify(self, token: str) -> Grant:
        """Its expiry and its audience are for each request to check."""
        digest = token_file.digest(token)
        self._seen.pop(digest, None)
        grant = self._read(await self._verified(token))
        self._seen[digest] = grant, time.monotonic() + REMEMBER_FOR
        if len(self._seen) > REMEMBERED:
            del self._seen[next(iter(self._seen))]
        return grant

    async def _verified(self, token: str) -> dict[str, Any]:
        try:
            header = jwt.get_unverified_header(token)
        except (jwt.PyJWTError, RecursionError):
            raise BadToken("The token is not a JWT") from None
        if header.get("alg") not in ALGORITHMS:
            raise BadToken("The token is not signed with a public-key algorithm")
        for key in await self._keys.named(header.get("kid")):
            try:
                return jwt.decode(
                    token,
                    key.key,
                    ALGORITHMS,
                    {"require": ["iss", "aud", "exp"], "verify_aud": False},
                    issuer=[self._url],
                    leeway=CLOCK_SKEW,
                )
            except (jwt.InvalidSignatureError, jwt.InvalidKeyError, TypeError, ValueError):
                continue  # Another key, or a key of another kind.
            except (jwt.PyJWTError, OverflowError) as fault:
                raise BadToken(_CAUSES.get(type(fault), "The token is malformed")) from None
        raise BadToken("The token is not signed by a key of the issuer")

    def _read(self, claims: dict[str, Any]) -> Grant:
        if not is_principal(principal := claims.get(self._auth.principal_claim, "")):
            raise BadToken("The token names no principal that can be used")
        if type(claims["exp"]) not in (int, float):
            raise BadToken("The token is malformed")
        granted = claims.get("scope", claims.get("scp"))
        scopes = _texts(granted.split() if isinstance(granted, str) else granted)
        usable = frozenset(filter(is_scope, scopes))
        caller = caller_for(self._auth, principal, usable, is_operator=False)
        return Grant(caller, claims["exp"], _texts(claims["aud"]))


def _texts(claim: object) -> frozenset[str]:
    given = claim if isinstance(claim, list) else [claim]
    return frozenset(text for text in given if isinstance(text, str))
