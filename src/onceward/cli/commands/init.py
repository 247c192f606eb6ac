"""`onceward init`: asks servers for their tools, and writes a configuration to begin with."""

import asyncio
import logging
import tempfile
from pathlib import Path

from msgspec import structs

from onceward import config
from onceward.cli.exits import Exit, Failure
from onceward.cli.logs import log_to_stderr
from onceward.cli.ui import output, screen
from onceward.config import ServerSettings, Settings
from onceward.config.clients.entries import read_entries
from onceward.config.clients.files import ClientFile
from onceward.config.locations import FILE_NAME, user_config
from onceward.install import drafts
from onceward.install.drafts import Draft
from onceward.library.client import open_client
from onceward.library.errors import OncewardError
from onceward.library.results import Tool


async def init(target: list[str], name: str | None, files: list[ClientFile]) -> Exit:
    path = Path(FILE_NAME)
    if path.exists() or path.is_symlink():
        raise Failure(f"{path} exists already. Move it away, or work in another folder", Exit.USAGE)
    found = [_from_target(target, name)] if target else _from_files(files)
    log_to_stderr(logging.WARNING)
    listed = await asyncio.gather(*(_list_tools(draft.server) for draft in found))
    if target and listed == [None]:
        raise Failure("The server did not list its tools, so nothing was written")
    text = drafts.HEAD + ("".join(map(drafts.server_text, found, listed)) or drafts.EXAMPLE)
    data = text.encode(errors="backslashreplace")
    with path.open("xb") as file:
        file.write(data)
    lines = [f"Wrote {path}"]
    for draft, tools in zip(found, listed, strict=True):
        lines.append(f"  {draft.server.name}: {_summary(draft, tools)}")
    lines += ["`onceward tools` tries it, and `onceward serve` serves it."] if found else []
    if files and (own := user_config()) != path.absolute():
        lines.append(f"A server that `onceward install` wraps takes its rules from {own} instead.")
    screen.draw(*map(screen.text, lines), wrap=False)
    return Exit.OK


def users_files(files: list[ClientFile]) -> list[ClientFile]:
    """Leaves out project files: they may come from a stranger, and `init` runs their commands."""
    for file in files:
        if file.project:
            output.remark(f"{file.path} is a project's, and is left out unless --file names it")
    if not (kept := [file for file in files if not file.project]):
        raise Failure("No other file was found, so nothing was written")
    return kept


def _from_target(target: list[str], name: str | None) -> Draft:
    settings = config.load_wrapped(
        None, target=target, name=name, headers=(), answer_within=None, deadline=None
    )
    return drafts.from_server(settings.servers[0])


def _from_files(files: list[ClientFile]) -> list[Draft]:
    found: dict[str, Draft] = {}
    taken: dict[str, str] = {}
    for entry in (entry for file in files for entry in read_entries(file)):
        draft = drafts.from_entry(entry, taken) if entry.is_enabled else None
        if draft is None or not (entry.name and entry.name.isprintable()):
            output.remark(f"{entry.name} is left out: it is switched off, or names no server")
        elif found.setdefault(entry.name, draft).table != draft.table:
            output.remark(f"A second server named {entry.name}, in {entry.file.path}, is left out")
    if files and not found:
        raise Failure(f"There is no server in {' or '.join(str(file.path) for file in files)}")
    return list(found.values())


async def _list_tools(server: ServerSettings) -> list[Tool] | None:
    """Calls no tool, and leaves the user's ledger alone."""
    settings = Settings(servers=(structs.replace(server, prefix=""),))
    with tempfile.TemporaryDirectory() as folder:
        async with open_client(settings, str(Path(folder, "ledger.db")), "init") as client:
            try:
                tools, is_whole = await client.tools()
            except OncewardError as fault:
                output.remark(str(fault))
                return None
    return tools if is_whole else None


def _summary(draft: Draft, tools: list[Tool] | None) -> str:
    said = "it did not list its tools"
    if tools is not None:
        writes = sum(tool.effect != "read" for tool in tools)
        said = f"{writes} of its {len(tools)} tools may write"
    variables = drafts.variables_in(draft.table)
    return f"{said}; set {', '.join(variables)} in the environment" if variables else said
