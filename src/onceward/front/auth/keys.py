"""An issuer's public keys. Only the configuration says where they are, and never a token."""

import asyncio
import contextlib
import json
import logging
import math
import time
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import jwt

from onceward.core.hosts import is_confidential
from onceward.core.text import one_line
from onceward.front.auth.grants import CannotCheck
from onceward.upstream.http_client import UnusableProxy, session_for

log = logging.getLogger(__name__)

FRESH_FOR = 300.0
PAUSE = 5.0  # Between fetches, or made-up key ids could have us flood the issuer.
FETCH_WITHIN = 10.0
MAX_DOCUMENT = 1 << 20


class Keys:
    def __init__(self, issuer: str, jwks_url: str | None) -> None:
        self._issuer, self._jwks_url = issuer, jwks_url
        self._keys: list[jwt.PyJWK] = []
        self._fetched_at = self._tried_at = -math.inf
        self._fetching: asyncio.Task[None] | None = None

    async def named(self, key_id: str | None) -> list[jwt.PyJWK]:
        """A key that we have is used at once, while the issuer is slow or down too."""
        now, is_missing = time.monotonic(), not self._matching(key_id)
        is_due = is_missing or now > self._fetched_at + FRESH_FOR
        if is_due and self._fetching is None and now > self._tried_at + PAUSE:
            self._fetching = asyncio.create_task(self._refresh())
        if is_missing and self._fetching:
            await asyncio.shield(self._fetching)
        found = self._matching(key_id)
        if not found and self._fetched_at < self._tried_at:
            raise CannotCheck("The gateway cannot get the issuer's keys. Its log has more")
        return found

    def _matching(self, key_id: str | None) -> list[jwt.PyJWK]:
        return [key for key in self._keys if key_id in (None, key.key_id)]

    async def fetch(self) -> list[jwt.PyJWK]:
        """Raises CannotCheck, with a cause that is not for callers to see."""
        try:
            async with asyncio.timeout(FETCH_WITHIN):
                return _signing_keys(await _get(self._jwks_url or await self._discover()))
        except (aiohttp.ClientError, OSError, ValueError, RecursionError) as fault:
            cause = one_line(str(fault)) or "it did not answer in time"
            raise CannotCheck(f"Cannot get the keys of {self._issuer}: {cause}") from None

    async def _refresh(self) -> None:
        try:
            self._keys = await self.fetch()
            self._fetched_at = self._tried_at = time.monotonic()
        except CannotCheck as fault:
            self._tried_at = time.monotonic()
            log.warning("%s", fault)
        finally:
            self._fetching = None

    async def _discover(self) -> str:
        for url in _metadata_urls(self._issuer):
            try:
                metadata = await _get(url)
            except UnusableProxy:
                raise
            except ValueError:
                continue
            if (named := metadata.get("issuer")) != self._issuer:
                raise ValueError(f"it calls itself {named}, and `issuer` must be exactly that")
            if isinstance(found := metadata.get("jwks_uri"), str):
                if not is_confidential(found):
                    raise ValueError("its jwks_uri is not an https:// URL")
                return found
        raise ValueError("it has no metadata with a jwks_uri. Set `jwks_url`")


def _metadata_urls(issuer: str) -> list[str]:
    """Those of OAuth and of OpenID Connect, in the order that MCP gives."""
    parts = urlsplit(issuer)
    origin, path = f"{parts.scheme}://{parts.netloc}", parts.path.removesuffix("/")
    urls = (
        f"{origin}/.well-known/oauth-authorization-server{path}",
        f"{origin}/.well-known/openid-configuration{path}",
        f"{origin}{path}/.well-known/openid-configuration",
    )
    return list(dict.fromkeys(urls))


async def _get(url: str) -> dict[str, Any]:
    """Raises ValueError unless the answer is a JSON object."""
    async with (
        session_for(url, aiohttp.ClientTimeout()) as http,
        http.get(url, allow_redirects=False) as response,
    ):
        if response.status != 200:
            raise ValueError(f"{url} answered HTTP {response.status}")
        body = bytearray()
        async for piece in response.content.iter_any():
            body += piece
            if len(body) > MAX_DOCUMENT:
                raise ValueError(f"{url} sent more than {MAX_DOCUMENT} bytes")
    with contextlib.suppress(ValueError):
        if isinstance(document := json.loads(body), dict):
            return document
    raise ValueError(f"{url} did not send a JSON object")


def _signing_keys(document: dict[str, Any]) -> list[jwt.PyJWK]:
    """A key that we cannot use does not spoil the others."""
    if not isinstance(entries := document.get("keys"), list):
        raise ValueError("its key set has no list of `keys`")
    keys = []
    for entry in entries:
        if isinstance(entry, dict) and entry.get("use", "sig") == "sig":
            with contextlib.suppress(jwt.PyJWTError, ValueError, TypeError, KeyError):
                keys.append(jwt.PyJWK(entry))
    return keys
