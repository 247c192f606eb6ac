"""What may be wrong with the way in which a client's entry starts Onceward."""

from collections.abc import Iterator, Sequence

from onceward.config.clients.entries import Entry
from onceward.core.model_clients import Patience, receipt_before
from onceward.core.text import seconds
from onceward.doctor import launches
from onceward.doctor.findings import Finding, Level, fault, warning
from onceward.doctor.launches import Launch
from onceward.install import starting
from onceward.install.upgrading import is_outdated
from onceward.install.wrapping import time_text


def examine(entry: Entry, servers: Sequence[Launch], ledger: str | None) -> Iterator[Finding]:
    if (wrapping := entry.wrapping) is None:
        return
    if entry.whole.get("sandboxEnabled"):
        cause = "It runs in the client's sandbox, which may keep it from writing the ledger"
        yield warning("sandbox", cause, "Let the sandbox write to the ledger's folder")
    if "--http" in wrapping.options:
        cause = "With --http the gateway does not answer on stdio, where the client speaks"
        yield fault("wrong_transport", cause, "Remove --http from the entry")
    if is_outdated(entry):
        cause = "It has a fixed time for receipts, and its writes end when its client does"
        yield Finding(Level.NOTE, "outdated", cause, "Run `onceward install` again")
    if ledger and starting.is_redirected(entry, ledger):
        cause = f"Windows gives {entry.file.title} a private copy of {ledger}, which no shell sees"
        yield fault("redirected_ledger", cause, "Give it a --ledger outside AppData")
    if servers:
        yield from _receipts(entry, servers[0])
    for launch in servers:
        if launch.server.url:
            yield from _remote(entry, launch, launch.server.url)


def _receipts(entry: Entry, launch: Launch) -> Iterator[Finding]:
    """A receipt that comes after the client has given up is never read."""
    environment, title = launches.environment(entry), entry.file.title
    # Where several clients read the file, the entry's own timeout is the first one's.
    habits, chosen = entry.client.habits, launch.answer_within
    waits = Patience(entry.timeout, environment).timeout(habits)
    if chosen == "auto":
        told = launch.client_timeout
        assumed = Patience(told, environment).timeout(habits)
        # Where no timeout is set, a shorter one is taken for a person's choice.
        if assumed == waits or (entry.timeout is None and assumed < waits):
            return
        flag = f"--client-timeout is {seconds(told)}" if told else "It has no --client-timeout"
        harm = "come too late" if receipt_before(assumed) >= waits else "come at the wrong time"
        cause = f"{flag}, but {title} waits {seconds(waits)} for a call, so receipts {harm}"
        right = time_text(entry.timeout)
        fix = f"Give it --client-timeout={right}" if right else "Remove --client-timeout"
        yield warning("stale_timeout", cause, fix)
    elif chosen and chosen >= waits:
        cause = f"A receipt comes after {seconds(chosen)}, but {title} waits {seconds(waits)}"
        flag = f" --client-timeout={time_text(entry.timeout)}" if entry.timeout else ""
        yield warning("late_receipt", cause, f"Give it --answer-within auto{flag}")


def _remote(entry: Entry, launch: Launch, url: str) -> Iterator[Finding]:
    title = entry.file.title
    if names := starting.network_variables(entry, url):
        cause = f"{title} does not pass on {', '.join(names)}, which this check had from the shell"
        fix = f"If the server needs them, add them to `{entry.form.passed_on or entry.form.env}`"
        yield warning("network_variables", cause, fix)
    if (limit := entry.client.max_message) and launch.max_message >= limit:
        cause = f"{title} closes a stdio connection at an answer of {limit >> 20} MiB"
        fix = 'If this server may give one, set `max_message = "9MiB"`, so that only its call fails'
        yield Finding(Level.NOTE, "message_limit", cause, fix)
