"""What a configuration names besides servers: a certificate, tokens, an issuer and plans.

Most configurations have none of these, so their libraries are loaded only on demand.
"""

import contextlib
import secrets
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from onceward.config import ConfigError, Settings, token_file
from onceward.config.settings import Auth, Tls
from onceward.doctor.findings import Finding, Level, fault, ok
from onceward.front.auth.grants import CannotCheck
from onceward.front.http import tls


async def examine(settings: Settings, *, sends_test: bool = False) -> list[Finding]:
    """`settings` must have passed through `anchored`, so that its paths are absolute."""
    findings = list(_certificate(settings.tls)) if settings.tls else []
    if settings.auth:
        findings += [*await _auth(settings.auth), *_own_approvals(settings)]
    if sends_test:
        findings += await _test_hooks(settings)
    for path in settings.plans.files.values() if settings.plans else ():
        findings += _plan(path)
    return findings or [ok("configuration", "It is valid")]


def _own_approvals(settings: Settings) -> Iterator[Finding]:
    for server in (*settings.servers, *([settings.plans.server] if settings.plans else [])):
        policies = {"*": server.defaults, **{glob: server.policy(glob) for glob, _ in server.tools}}
        names = [glob for glob, it in policies.items() if it.approve and it.approvers is None]
        if names:
            cause = f"On {server.name}, a caller can approve its own calls to these"
            yield Finding(
                Level.WARNING, "no_approvers", cause, "Give them `approvers`", tuple(names)
            )


async def _test_hooks(settings: Settings) -> list[Finding]:
    from onceward.notify import messages, sending

    findings = []
    for hook in settings.notify:
        try:
            message = messages.of_test(f"test-{secrets.token_hex(8)}", time.time())
            await sending.send(hook, message, settings.public_console, time.time())
            findings.append(ok("notify", f"{hook.label} took a test event"))
        except sending.NotDelivered as error:
            cause = f"{hook.label} did not take a test event: {error}"
            findings.append(fault("notify", cause, "Correct its [[notify]], or the receiver"))
    return findings or [fault("notify", "No hook is configured", "Add a [[notify]] table")]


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
