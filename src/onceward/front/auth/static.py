"""Static tokens. Their file is read again whenever it changes."""

import logging
import math
from pathlib import Path

from onceward.config import ConfigError, token_file
from onceward.config.settings import Auth
from onceward.front.auth.grants import BadToken, CannotCheck, Grant, caller_for

log = logging.getLogger(__name__)


class StaticTokens:
    """Raises ConfigError if the file cannot be read."""

    def __init__(self, auth: Auth, path: Path) -> None:
        self._auth, self._path = auth, path
        self._stamp = self._stamp_now()
        self._grants: dict[str, Grant] | None = self._read()

    def grant(self, secret: str) -> Grant:
        if (stamp := self._stamp_now()) != self._stamp:
            # The old list is not kept: the edit that broke the file may have been a revocation.
            self._stamp, self._grants = stamp, None
            try:
                self._grants = self._read()
            except ConfigError as fault:
                log.error("No static token is accepted: %s", fault)
        if self._grants is None:
            raise CannotCheck("The gateway cannot read its file of tokens")
        # The lookup is by hash, so its timing gives away nothing about a token.
        if (grant := self._grants.get(token_file.digest(secret))) is None:
            raise BadToken("The token is unknown, or was revoked")
        return grant

    def _stamp_now(self) -> tuple[int, ...]:
        try:
            found = self._path.stat()
        except OSError:
            return ()
        return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns

    def _read(self) -> dict[str, Grant]:
        return {
            token.sha256: Grant(
                caller_for(
                    self._auth, token.principal, frozenset(token.scopes), is_operator=token.operator
                ),
                token.expires_at.timestamp() if token.expires_at else math.inf,
            )
            for token in token_file.read(self._path)
        }
