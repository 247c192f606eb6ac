"""TLS from certificate files."""

import ssl

from onceward.config import ConfigError
from onceward.config.settings import Tls


def context(tls: Tls) -> ssl.SSLContext:
    """Raises ConfigError."""
    for name, path in (("certificate", tls.certificate), ("key", tls.key or tls.certificate)):
        try:
            path.open("rb").close()
        except OSError as fault:
            raise ConfigError(f"tls.{name}: {path} cannot be read: {fault.strerror}") from None
    made = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        made.load_cert_chain(tls.certificate, tls.key, _no_passphrase)
    except ssl.SSLError as fault:
        if fault.reason == "KEY_VALUES_MISMATCH":
            raise ConfigError("tls.key: it is not the key of this certificate") from None
        cause = "it needs a certificate and its key, both in PEM form"
        raise ConfigError(f"tls: {cause} ({fault.reason or 'one is not'})") from None
    made.set_alpn_protocols(["h2", "http/1.1"])
    return made


def renew(listening: ssl.SSLContext, renewed: ssl.SSLContext) -> None:
    """Later handshakes get the new certificate. A socket keeps the context that it listens with."""

    def switch(connection: ssl.SSLObject | ssl.SSLSocket, _name: str | None, _: object) -> None:
        connection.context = renewed

    listening.sni_callback = switch


def _no_passphrase() -> str:
    """Without this, OpenSSL would wait for someone to type a passphrase."""
    raise ConfigError("tls.key: it is encrypted. Give one that needs no passphrase")
