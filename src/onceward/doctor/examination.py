"""Decides what is to be checked, and checks it all at once."""

import asyncio
import collections
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from pathlib import Path

from msgspec import Struct, structs

from onceward import config
from onceward.config import ConfigError, Settings
from onceward.config.clients.entries import Entry, read_entries, wrapped_servers
from onceward.config.clients.files import ClientFile, find_files, identify
from onceward.config.clients.known import CLIENTS
from onceward.config.errors import nearest
from onceward.config.locations import anchored, find_config
from onceward.core.text import masked
from onceward.doctor import configuration, entries, launches, ledgers, ports, servers
from onceward.doctor.findings import Finding, Level, Section, fault, ok, warning
from onceward.doctor.launches import Launch
from onceward.upstream.masking import Masker

MAX_STARTING = 8  # Commands that may be starting at the same time.


class Scope(Struct, frozen=True, kw_only=True):
    config: Path | None
    ledger: str | None
    clients: Sequence[str]
    files: Sequence[Path]
    http: str | None
    notify: bool = False  # Sends a test event to each hook.


class _Check(Struct, frozen=True):
    """The findings on a subject so far, and what is still to be checked."""

    subject: str
    findings: Sequence[Finding] = ()
    launch: Launch | None = None
    ledger: str | None = None
    settings: Settings | None = None


async def examine(
    scope: Scope, before: Callable[[Settings], None]
) -> AsyncGenerator[Section, None]:
    """Runs all checks concurrently, and yields their sections in order.

    Servers are started and asked for their tools, but no tool is called. `before` is given every
    server that will be started. Raises ConfigError for a wrong scope.
    """
    checks = list(_plan(scope))
    before(Settings(servers=tuple(check.launch.server for check in checks if check.launch)))
    slots = asyncio.Semaphore(MAX_STARTING)
    # Two copies of one server could fight over a port or a file, and neither be at fault.
    by_command: dict[object, asyncio.Lock] = collections.defaultdict(asyncio.Lock)

    async def run(check: _Check) -> Section:
        findings = list(check.findings)
        if check.settings:
            findings += await configuration.examine(check.settings, sends_test=scope.notify)
        if check.ledger:
            findings += await ledgers.examine(check.ledger)
        if (launch := check.launch) and launch.server.is_remote:
            findings += await _examine_server(launch)
        elif launch:
            async with by_command[launch.server.command, launch.server.args], slots:
                findings += await _examine_server(launch)
        return Section(check.subject, findings)

    running = [asyncio.create_task(run(check)) for check in checks]
    try:
        for task in running:
            yield await task
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)


async def _examine_server(launch: Launch) -> list[Finding]:
    # PATH is not masked, because a finding about a missing command has to show it.
    path = {launch.server.env.get("PATH"), launch.inherited.get("PATH")}
    secrets = [secret for secret in launch.server.secrets if secret not in path]
    found = await servers.examine(launch)
    mask_likely_secrets = (
        Masker().text
    )  # What a server prints may hold secrets that we were never told.
    return [
        structs.replace(each, cause=mask_likely_secrets(masked(each.cause, secrets)))
        for each in found
    ]


def _plan(scope: Scope) -> Iterator[_Check]:
    for name in set(scope.clients) - CLIENTS.keys():
        raise ConfigError(f"There is no client `{name}`. The nearest is `{nearest(name, CLIENTS)}`")
    ours = launches.canonical(config.ledger_location(scope.ledger))
    if scope.http is not None:
        yield _Check("Port", [ports.check(scope.http)])
    if scope.config or not (scope.clients or scope.files):
        yield from _configuration(scope.config)
    used = {ours: None}
    for check in _clients(scope, ours):
        if check.ledger:  # Many entries share one, which is checked once.
            used[check.ledger] = None
        yield structs.replace(check, ledger=None)
    for location in used:
        yield _Check(f"Ledger {ledgers.shown(location)}", ledger=location)


def _configuration(given: Path | None) -> Iterator[_Check]:
    if (path := find_config(given, search_cwd=True)) is None:
        yield _Check("Configuration", [ok("configuration", "There is none, and `wrap` needs none")])
        return
    left_out: list[str] = []
    try:
        settings = config.load(path, wrapped=wrapped_servers(Path.cwd()), left_out=left_out.append)
    except ConfigError as error:
        yield _Check(f"Configuration {path}", [fault("configuration", str(error), "Correct that")])
        return
    fix = "If it needs a variable, export it and try again"
    findings = [warning("not_started", cause, fix) for cause in left_out]
    yield _Check(f"Configuration {path}", findings, settings=anchored(settings, path))
    for launch in launches.from_settings(settings, path):
        yield _Check(f"Server {launch.server.name}", launch=launch)


def _clients(scope: Scope, ours: str) -> Iterator[_Check]:
    client = CLIENTS[scope.clients[0]] if scope.clients else None
    for path in scope.files:
        try:
            file = identify(path, client)
        except ConfigError as error:
            yield _unreadable(f"File {path}", error)
        else:
            yield from _file(file, ours, may_start=True)
    if scope.files:
        return
    files = find_files(Path.cwd(), scope.clients)
    if not files:
        cause = "No client's file was found. --file names one in another place"
        yield _Check("Clients", [Finding(Level.NOTE, "client_file", cause)])
    for file in files:
        # A project's file may come from a stranger, so its servers start only if --file names it.
        yield from _file(file, ours, may_start=file.project is None)


def _file(file: ClientFile, ours: str, *, may_start: bool) -> Iterator[_Check]:
    subject = f"{file.title}: {file.path}"
    try:
        found = [entry.filled() for entry in read_entries(file) if entries.is_server(entry)]
    except ConfigError as error:
        yield _unreadable(subject, error)
        return
    wrapped = sum(entry.is_wrapped for entry in found)
    summary = ok("client_file", f"Servers switched on: {len(found)}. Behind Onceward: {wrapped}")
    if found and not may_start:
        cause = "It belongs to a project, so what it names was not started"
        fix = "If you trust it, name it with --file"
        yield _Check(subject, [summary, Finding(Level.NOTE, "not_started", cause, fix)])
        return
    yield _Check(subject, [summary])
    for entry in found:
        yield from _entry(entry, ours)


def _entry(entry: Entry, ours: str) -> Iterator[_Check]:
    subject = f"Server {entry.label} in {entry.file.title}"
    findings, started, ledger = entries.inspect(entry)
    if ledger and ledger != ours:
        findings.append(ledgers.split(ledger, ours, is_named=entry.ledger is not None))
    if started and not started[0].is_merged:
        yield _Check(subject, findings, started[0], ledger)
        return
    yield _Check(subject, findings or [ok("configuration", "It is valid")], ledger=ledger)
    for launch in started:
        yield _Check(f"{subject}, its server {launch.server.name}", launch=launch)


def _unreadable(subject: str, error: ConfigError) -> _Check:
    fix = "Correct that. Until then the client may start none of its servers"
    return _Check(subject, [fault("client_file", str(error), fix)])
