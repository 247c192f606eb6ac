"""Works out how a server would be started: by whom, with which settings and which variables."""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from msgspec import Struct, structs

from onceward import config
from onceward.config import ServerSettings, Settings
from onceward.config.clients.entries import Entry
from onceward.config.command_line import own_command
from onceward.config.loading import for_stdio_client, with_operation_tool
from onceward.config.locations import find_config, user_config
from onceward.config.secrets import find_secrets
from onceward.core.model_clients import AnswerWithin

# The only variables that the official SDKs pass on to a server.
_PASSED = ("HOME", "LOGNAME", "SHELL", "TERM", "USER")


class Launch(Struct, frozen=True, kw_only=True):
    server: ServerSettings
    max_message: int
    inherited: Mapping[str, str]  # The environment before the server's own `env` is applied.
    answer_within: AnswerWithin = None  # Of the gateway that the entry starts.
    client_timeout: float | None = None  # What that gateway is told of its client.
    entry: Entry | None = None  # None if it is started from a shell.
    is_merged: bool = False  # It is served by `serve`, not by `wrap`.
    rules_file: Path | None = None  # The file that would hold its `[servers.NAME]` table.

    @property
    def is_protected(self) -> bool:
        return self.entry is None or self.entry.is_wrapped

    @property
    def starter(self) -> str:
        return self.entry.file.title if self.entry else "this shell"


def from_settings(settings: Settings, file: Path | None = None) -> list[Launch]:
    return [
        Launch(
            server=server,
            max_message=settings.max_message,
            inherited=os.environ,
            is_merged=True,
            rules_file=file,
        )
        for server in settings.servers
    ]


def from_entry(entry: Entry) -> tuple[list[Launch], str | None]:
    """Its servers, and its ledger if it has one. Raises ConfigError.

    A wrapped entry is not run as it is written, since a gateway may pick up unfinished writes.
    """
    inherited, folder = environment(entry), working_folder(entry)
    settings, ledger, rules_file = Settings(servers=(_bare(entry),)), None, None
    words = own_command(entry.argv) or []
    if words:
        with _environment_of(inherited), contextlib.chdir(folder):
            settings, ledger, rules_file = _gateway_settings(entry, words[0])
    launches = [
        Launch(
            server=structs.replace(server, cwd=server.cwd or str(folder)),
            max_message=settings.max_message,
            inherited=inherited,
            answer_within=settings.answer_within,
            client_timeout=settings.patience.entry_timeout,
            entry=entry,
            is_merged=words[:1] == ["serve"],
            rules_file=rules_file,
        )
        for server in settings.servers
    ]
    return launches, ledger


def environment(entry: Entry) -> dict[str, str]:
    """The variables that the entry gets from every client that reads its file."""
    client = max(entry.file.clients, key=lambda each: each.is_desktop)
    if (client.is_desktop or client.form.passed_on) and sys.platform != "win32":
        asked = entry.whole.get(entry.form.passed_on or "")
        names = [*_PASSED, *(asked if isinstance(asked, list) else ())]
    else:
        names = [name for name in os.environ if not name.startswith(("ONCEWARD_", "XDG_"))]
    passed = {name: value for name, value in os.environ.items() if name in names}
    return {**passed, "PATH": client.search_path(), **entry.env}


def working_folder(entry: Entry) -> Path:
    is_desktop = all(client.is_desktop for client in entry.file.clients)
    usual = entry.project or (Path.home() if is_desktop else Path.cwd())
    return usual / os.path.expanduser(entry.cwd or "")  # noqa: PTH111


def _bare(entry: Entry) -> ServerSettings:
    values = [*entry.env.values(), *entry.headers.values()]
    return ServerSettings(
        name=entry.name,
        prefix="",
        command=entry.command,
        args=entry.args,
        url=None if entry.command else entry.url,
        headers=entry.headers,
        secrets=find_secrets(args=entry.args, url=entry.url, values=values),
    )


def _gateway_settings(entry: Entry, command: str) -> tuple[Settings, str, Path | None]:
    wrapping = entry.wrapping
    assert wrapping
    options = wrapping.options
    file = Path(options["--config"]) if "--config" in options else None
    if command == "serve":
        settings = config.load(file)
        if not settings.servers:
            raise config.ConfigError("`onceward serve` finds no server there: give it --config")
    else:
        settings = config.load_wrapped(
            file,
            target=wrapping.target,
            name=options.get("--name"),
            headers=[f"{name}: {value}" for name, value in wrapping.headers.items()],
            answer_within=options.get("--answer-within"),
            deadline=options.get("--deadline"),
            preset=options.get("--preset"),
            transport=options.get("--transport"),
            start_within=options.get("--start-within"),
        )
    settings = for_stdio_client(settings, options.get("--client-timeout"))
    if "--operation-tool" in options:
        settings = with_operation_tool(settings, options["--operation-tool"])
    hidden = find_secrets(values=entry.env.values())
    servers = tuple(structs.replace(s, secrets=(*s.secrets, *hidden)) for s in settings.servers)
    ledger = config.ledger_location(options.get("--ledger"))
    rules_file = None
    if command == "serve" or "--name" in options:
        rules_file = find_config(file, search_cwd=command == "serve") or user_config()
    return structs.replace(settings, servers=servers), canonical(ledger), rules_file


def canonical(ledger: str) -> str:
    return ledger if "://" in ledger else os.path.realpath(ledger)


@contextlib.contextmanager
def _environment_of(variables: Mapping[str, str]) -> Iterator[None]:
    """The configuration reads the process's own variables. Nothing else runs meanwhile."""
    ours = dict(os.environ)
    try:
        os.environ.clear()
        os.environ.update(variables)
        yield
    finally:
        os.environ.clear()
        os.environ.update(ours)
