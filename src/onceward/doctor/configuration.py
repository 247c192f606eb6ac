"""What a configuration names besides servers: a certificate, tokens, an issuer and plans.

Most configurations have none of these, so their libraries are loaded only on demand.
"""

import contextlib
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from onceward.config import ConfigError, Settings, token_file
from onceward.config.settings import Auth, Tls
from onceward.doctor.findings import Finding, fault, ok
from onceward.front.auth.grants import CannotCheck
from onceward.front.http import tls


async def examine(settings: Settings) -> list[Finding]:
    """`settings` must have passed through `anchored`, so that its paths are absolute."""
    findings = list(_certificate(settings.tls)) if settings.tls else []
    if settings.auth:
        findings += await _auth(settings.auth)
    for path in settings.plans.files.values() if settings.plans else ():
        findings += _plan(path)
    return findings or [ok("configuration", "It is valid")]


def _certificate(files: Tls) -> Iterator[Finding]:
    try:
        tls.context(files)
    except ConfigError as error:
        yield fault("certificate", str(error), "Correct [tls]. Until then --http does not start")
        return
    if (end := _expiry(files.certificate)) and end < datetime.now(UTC):
        cause = f"tls.certificate: it expired on {end:%Y-%m-%d}, so clients refuse it"
        yield fault("certificate", cause, "Renew it, and restart the gateway")


def _expiry(chain: Path) -> datetime | None:
    from cryptography import x509

    with contextlib.suppress(ValueError):  # OpenSSL reads more forms than this library.
        return x509.load_pem_x509_certificate(chain.read_bytes()).not_valid_after_utc
    return None


async def _auth(auth: Auth) -> list[Finding]:
    from onceward.front.auth.keys import Keys

    findings = []
    if auth.tokens:
        try:
            token_file.read(auth.tokens)
        except ConfigError as error:
            fix = "Correct `auth.tokens`, or that file. Until then --http does not start"
            findings.append(fault("auth", str(error), fix))
    if auth.issuer:
        fix = "Correct `issuer` or `jwks_url`. Until then none of its tokens is accepted"
        try:
            if not await Keys(auth.issuer, auth.jwks_url).fetch():
                findings.append(fault("auth", f"{auth.issuer} has no key to sign with", fix))
        except CannotCheck as error:
            findings.append(fault("auth", str(error), fix))
    return findings


def _plan(path: str) -> list[Finding]:
    from onceward.plans.checker import compile_plan
    from onceward.plans.files import PlanError, PlanFile

    try:
        file = PlanFile(path)
        if faults := compile_plan(file.data)[1]:
            raise file.refusal(faults)
    except PlanError as error:
        fix = "Correct that. Until then `serve` does not start"
        return [fault("plan", cause, fix) for cause in error.faults]
    return []
