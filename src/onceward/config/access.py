"""The settings that say who may call over HTTP: `[auth]` and `[tls]`."""

from pathlib import Path

from msgspec import Struct


class Auth(Struct, frozen=True, kw_only=True):
    tokens: Path | None = None
    issuer: str | None = None
    public_url: str | None = None
    audience: tuple[str, ...] = ()
    jwks_url: str | None = None
    principal_claim: str = "sub"
    scopes: tuple[str, ...] = ()
    required_scopes: tuple[str, ...] = ()
    operators: tuple[str, ...] = ()
    operator_scope: str | None = None

    def __post_init__(self) -> None:
        if self.issuer is None and (self.audience or self.jwks_url):
            raise ValueError("`audience` and `jwks_url` need an `issuer`")
        if self.issuer is None and self.tokens is None:
            raise ValueError("it needs `tokens`, `issuer` or both")
        if self.issuer and self.public_url is None:
            raise ValueError("`issuer` needs `public_url`, the address at which clients reach us")


class Tls(Struct, frozen=True):
    certificate: Path
    key: Path | None = None  # None if it is in the certificate's file.
