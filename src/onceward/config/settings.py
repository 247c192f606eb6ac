"""The settings, checked and typed. Times are in seconds and sizes in bytes."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from msgspec import Struct, structs

from onceward.core.model_clients import AnswerWithin, Patience
from onceward.core.needs import Need
from onceward.core.policy import CallerRate, Limits, Policy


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


class Hook(Struct, frozen=True, kw_only=True):
    """Where people are notified."""

    url: str | None = None
    command: tuple[str, ...] = ()
    secret: bytes | None = None
    format: Literal["json", "slack"] = "json"
    on: tuple[Need, ...] = tuple(Need)
    payloads: bool = False
    console: str | None = None

    def __post_init__(self) -> None:
        if bool(self.url) == bool(self.command):
            raise ValueError("it needs either `url` or `command`")
        if self.secret and self.command:
            raise ValueError("only a `url` is signed with a `secret`")
        if not self.on:
            raise ValueError("with an empty `on` it would be told nothing")

    @property
    def label(self) -> str:
        """The rest of a URL is a secret."""
        return urlsplit(self.url).hostname or "" if self.url else Path(self.command[0]).name


MIB = 1024 * 1024
DAY = 24 * 3600.0


def overlay(policy: Policy, changes: Mapping[str, Any]) -> Policy:
    """Applies a table to a policy.

    Later settings replace earlier ones, except that `allow`, `deny`, `redact` and `budget`
    accumulate, so that no table can lift another's restriction.
    """
    merged = dict(changes)
    for name in changes.keys() & {"allow", "deny", "redact", "budget"}:
        merged[name] = (*getattr(policy, name), *changes[name])
    if "limits" in changes:
        limits = structs.asdict(changes["limits"])
        given = {name: value for name, value in limits.items() if value is not None}
        merged["limits"] = structs.replace(policy.limits, **given)
    return structs.replace(policy, **merged)


class ServerSettings(Struct, frozen=True, kw_only=True):
    name: str
    prefix: str
    command: str | None = None
    args: tuple[str, ...] = ()
    env: Mapping[str, str] = {}
    cwd: str | None = None
    url: str | None = None
    headers: Mapping[str, str] = {}
    protocol: Literal["mcp", "packet"] = "mcp"
    openapi: str | None = None  # With this, `url` may be left to the document.
    key_header: str | None = None
    transport: Literal["sse", "streamable"] | None = None  # None detects it.
    trust_hints: bool = True
    trust_refusals: bool = True
    send_cancels: bool = True
    send_meta: bool = True
    start_within: float = 60.0
    revision: str | None = None  # None detects it.
    isolate: Literal["none", "principal", "session"] = "principal"
    limits: Limits = Limits(max_running=64, max_queued=1024)
    # Values that must never reach the ledger or a log.
    secrets: tuple[str, ...] = ()
    defaults: Policy = Policy()
    # Each tool table, as a glob and the Policy fields that it sets, in the order of `overlay`.
    tools: tuple[tuple[str, Mapping[str, Any]], ...] = ()

    @property
    def is_remote(self) -> bool:
        return bool(self.url or self.openapi)

    def policy(self, tool: str) -> Policy:
        policy = self.defaults
        for glob, changes in self.tools:
            if glob == tool or fnmatchcase(tool, glob):
                policy = overlay(policy, changes)
        return policy


class ServedPlans(Struct, frozen=True):
    """Plans are served as the tools of a server of our own, so every rule applies to them."""

    files: Mapping[str, str]  # By the tool's name.
    server: ServerSettings


class Settings(Struct, frozen=True, kw_only=True):
    servers: tuple[ServerSettings, ...] = ()
    answer_within: AnswerWithin = 50.0
    patience: Patience = Patience()  # This and the next come from the command line, not the file.
    outlives_client: bool = False
    repeat_window: float = 15 * 60.0
    retention: float = 30 * DAY
    max_ledger_size: int = 2048 * MIB
    lease: float = 15.0
    max_message: int = 64 * MIB
    max_payload: int = 1_000_000
    stop_delay: float = 0.0
    stop_within: float = 10.0
    model_may_resolve: bool = True
    operation_tool: bool | str = True  # Text gives it another name.
    plan_tool: bool = False
    plans: ServedPlans | None = None  # None unless there is a plan to serve, or `plan_tool`.
    functions: ServerSettings | None = (
        None  # In a program: the server of its own tools, as yet none.
    )
    session_idle: float = DAY
    stream_retention: float = 3600.0
    max_stream_events: int = 1000
    max_stream_size: int = 8 * MIB
    allowed_origins: tuple[str, ...] = ()
    allowed_hosts: tuple[str, ...] = ()
    request_within: float = 30.0
    caller_rate: tuple[CallerRate, ...] = ()
    notify: tuple[Hook, ...] = ()
    auth: Auth | None = None
    tls: Tls | None = None

    @property
    def public_console(self) -> str | None:
        return f"{self.auth.public_url}/console/" if self.auth and self.auth.public_url else None
