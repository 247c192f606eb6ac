"""What can be said of an entry in a client's file without starting it."""

import os
import re

from onceward.config import ConfigError, values
from onceward.config.clients.entries import Entry
from onceward.config.errors import Invalid
from onceward.config.kinds import parse
from onceward.doctor import gateways, launches, local
from onceward.doctor.findings import Finding, fault, warning
from onceward.doctor.launches import Launch


def obstacle(entry: Entry) -> Finding | None:
    """Why it cannot be started from here. Its variables have been filled in."""
    texts = [*entry.argv, *entry.env.values(), *entry.headers.values(), entry.url, entry.cwd]
    has_odd_name = not all(re.fullmatch("[^=]+", name) for name in entry.env)
    if has_odd_name or re.search("[\0\ud800-\udfff]", "".join(filter(None, [*texts, *entry.env]))):
        cause = "It has a character, or a variable's name, that no program can be given"
        return fault("client_file", cause, "Remove any NUL, and any = in a variable's name")
    for text in filter(None, texts):
        if found := re.search(r"\$\{\{?[\w:. ]{1,80}\}\}?|\{(env|file):[^}]{1,80}\}", text):
            cause = f"It was not started, because {found[0]} has no value here"
            return warning("not_started", cause, "If it is a variable, export it and try again")
    refused = [key for key in ("oauth", "oauth_resource") if key in entry.fields]
    if entry.command and refused and entry.client.name == "codex":
        cause = f"{entry.file.title} refuses its whole file, for the `{refused[0]}` of a command"
        return fault("client_file", cause, "Remove that field")
    if entry.whole.get("envFile") or entry.whole.get("env_keys"):
        cause = "It was not started, because the client reads its variables from elsewhere"
        return warning("not_started", cause, "See the client's own log for this server")
    if entry.command:
        folder = launches.working_folder(entry)
        path = launches.environment(entry)["PATH"]
        return local.cannot_start(entry.command, path, str(folder), entry.file.title)
    if not entry.url:
        return _without_server(entry)
    try:
        parse(values.URL, entry.url, ())
    except Invalid as error:
        if entry.url.startswith(("ws://", "wss://")):
            return warning(
                "not_started", "A WebSocket server is not checked", "Try it in the client"
            )
        return fault("wrong_url", f"Its URL is wrong: {error.cause}", "Correct the URL")
    return None


def _without_server(entry: Entry) -> Finding:
    if "url" in entry.fields and not entry.form.urls:
        cause = f"{entry.file.title} takes no `url` from its file, and may erase every server"
        return fault("wrong_transport", cause, "Make the entry run `onceward wrap URL` instead")
    cause = "It has no command or URL in a form that this client reads"
    return fault("client_file", cause, f"Give `{entry.form.command}`, with its arguments as a list")


def is_server(entry: Entry) -> bool:
    """Claude Code also lists the servers of projects that are gone."""
    is_gone = entry.project and not os.path.isdir(entry.project)  # noqa: PTH112 (Path may raise.)
    return entry.is_enabled and not is_gone and entry.names_server


def inspect(entry: Entry) -> tuple[list[Finding], list[Launch], str | None]:
    """Its findings, the servers to start for it, and its ledger."""
    if found := obstacle(entry):
        return [found], [], None
    try:
        servers, ledger = launches.from_entry(entry)
    except ConfigError as error:
        fix = f"Correct that. Only the entry's `{entry.form.env}` is sure to reach Onceward"
        return [fault("configuration", str(error), fix)], [], None
    return list(gateways.examine(entry, servers, ledger)), servers, ledger
