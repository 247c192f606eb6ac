"""`onceward install` and `onceward uninstall`: show, ask, and write."""

import difflib
import json
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from rich.text import Text

from onceward.cli import run_async
from onceward.cli.exits import Exit, Failure
from onceward.cli.ui import output, screen
from onceward.cli.ui.asking import agrees
from onceward.cli.ui.wording import counted
from onceward.config import ConfigError
from onceward.config.clients.entries import Entry
from onceward.config.clients.files import ClientFile, find_files, identify
from onceward.config.clients.known import CLIENTS
from onceward.config.errors import nearest
from onceward.config.ready_made import keeps_contents
from onceward.config.secrets import find_secrets
from onceward.core.text import masked, printable
from onceward.install import changes
from onceward.install.changes import Change
from onceward.install.sign_in import scope_of
from onceward.install.starting import unredirected_ledger
from onceward.install.wrapping import preset_of

_PLANNERS: dict[str, Callable[[ClientFile], Change]] = {
    "install": changes.install,
    "uninstall": changes.uninstall,
}
_DOES = {"install": "wrap", "uninstall": "unwrap"}
_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


def run(
    verb: str,
    clients: list[str],
    paths: list[Path],
    *,
    dry_run: bool,
    yes: bool,
    login: bool = False,
) -> Exit:
    status, planned = Exit.OK, []
    for file in chosen_files(clients, paths):
        try:
            planned.append(_PLANNERS[verb](file))
        except ConfigError as fault:
            output.remark(f"{fault}. The file is left untouched")
            status = Exit.USAGE
    # A script that pipes in its "y" has not agreed to wait for a browser.
    if not dry_run and (login or (not yes and sys.stdin and sys.stdin.isatty())):
        if not _log_in(
            [entry for change in planned for entry in change.need_login], asks=not login
        ):
            status = status or Exit.FAILURE
        planned = [changes.install(each.file) if each.need_login else each for each in planned]
    for change in planned:
        screen.draw(*_describe(change), wrap=False)
    pending = [change for change in planned if change.changed]
    if not pending:
        _say("Nothing to change.")
        return status
    servers = counted(sum(len(change.changed) for change in pending), "server")
    verbs = dict.fromkeys(_verb(change, entry) for change in pending for entry in change.changed)
    work = f"{' or '.join(verbs)} {servers} in {counted(len(pending), 'file')}"
    if dry_run:
        _say(f"This would {work}. Nothing was changed.")
        return status
    if not (yes or agrees(f"{work.capitalize()}?")):
        _say("Nothing was changed.")
        return Exit.FAILURE
    written = [change for change in pending if _write(change)]
    if titles := dict.fromkeys(c.title for change in written for c in change.file.clients):
        _say(f"Restart {', '.join(titles)} to take up the change.")
    if written and verb == "install":
        _say("`onceward doctor` checks the set-up, and `onceward uninstall` undoes it.")
    return status if written == pending else Exit.FAILURE


def _log_in(entries: list[Entry], *, asks: bool) -> bool:
    """Once for each URL. Returns whether every login that was tried succeeded."""
    has_failed = False
    for url, entry in {e.filled().url or "": e for e in entries if e.is_enabled}.items():
        where = f"{entry.label} of {entry.file.title}, at {urlsplit(url).hostname},"
        if asks and not agrees(printable(f"{where} may need a login. Log in, to wrap it?")):
            continue
        from onceward.cli.commands.login import login

        try:
            run_async(
                login(None, url, scope=scope_of(entry), client_id=None, port=0, opens_browser=True)
            )
        except (Failure, ConfigError) as fault:
            output.remark(f"{entry.label} is not wrapped. {fault}")
            has_failed = True
    return not has_failed


def chosen_files(names: list[str], paths: list[Path]) -> list[ClientFile]:
    for name in names:
        if name not in CLIENTS:
            hint = f"the nearest is `{nearest(name, CLIENTS)}`, of {', '.join(CLIENTS)}"
            raise Failure(f"There is no client `{name}`; {hint}", Exit.USAGE)
    if paths and len(names) > 1:
        raise Failure("With --file, one --client says whose file it is", Exit.USAGE)
    if paths:
        files = [identify(path, CLIENTS[names[0]] if names else None) for path in paths]
        return list({file.path.resolve(): file for file in files}.values())
    if found := find_files(Path.cwd(), names):
        return found
    whose = " or ".join(CLIENTS[name].title for name in names) or "any MCP client"
    raise Failure(f"Found no file of {whose}. Name one with --file")


def _describe(change: Change) -> Iterator[Text]:
    file, does = change.file, _DOES[change.verb]
    yield Text.assemble(screen.text(file.title, "bold"), "  ", screen.text(str(file.path)))
    for entry in change.changed:
        preset = None if entry.is_wrapped else preset_of(entry)
        with_preset = f", with the preset `{preset}`" if preset else ""
        yield screen.text(f"  {_verb(change, entry)} {entry.label}{with_preset}")
        if preset and keeps_contents(preset):
            kept = "what a write replaces is then kept in the ledger, for `onceward undo`"
            yield screen.text(f"    {kept}", "yellow")
    for entry, reason in change.left:
        yield screen.text(f"  leave {entry.label}: {reason}", "yellow")
    if not (change.changed or change.left):
        yield screen.text(f"  no server to {does}", "dim")
    if change.changed and change.verb == "install" and file.project:
        yield screen.text("  whoever shares this file will need `onceward` on PATH", "yellow")
    ledger = next(filter(None, map(unredirected_ledger, change.changed)), None)
    if ledger and change.verb == "install":
        cause = "Windows hides what this app writes under AppData, so it gets another ledger"
        fix = f"For `console`, `status` and other clients to share it, set ONCEWARD_LEDGER={ledger}"
        yield screen.text(f"  {cause}. {fix}", "yellow")
    yield from _diff(change)
    yield Text()


def _verb(change: Change, entry: Entry) -> str:
    return "upgrade" if change.verb == "install" and entry.is_wrapped else _DOES[change.verb]


def _diff(change: Change) -> Iterator[Text]:
    sources = (change.before, change.after)
    old, new = (re.split(r"\r\n|\r|\n", source.text.lstrip("\ufeff")) for source in sources)
    lines = list(difflib.unified_diff(old, new, n=1, lineterm=""))[2:]
    secrets = _secrets([source.data for source in sources], "\n".join(lines))
    for line in lines:
        yield screen.text(masked(line, secrets).expandtabs(4), _COLOURS.get(line[0], "dim"))


def _secrets(data: Any, shown: str) -> list[str]:
    """From anywhere in the file, since a diff shows an entry's neighbours too."""
    words, seen, pending = [], set(), [data]
    while pending:
        value = pending.pop()
        if isinstance(value, dict | list) and id(value) not in seen:
            seen.add(id(value))
            pairs = value.items() if isinstance(value, dict) else [("", item) for item in value]
            texts = [(name, item) for name, item in pairs if isinstance(item, str)]
            if any(spelt in shown for _, text in texts for spelt in _spellings(text)):
                words += [f"{name}={text}" if name else text for name, text in texts]
            pending += [item for _, item in pairs]
    found = [s for s in find_secrets(args=words) if not re.search(r"\$\{|\{env:", s)]
    return [spelt for secret in found for spelt in _spellings(secret)]


def _spellings(text: str) -> tuple[str, str]:
    return text, json.dumps(text)[1:-1]


def _write(change: Change) -> bool:
    try:
        backup = changes.apply(change)
    except (ConfigError, OSError) as fault:
        cause = fault if isinstance(fault, ConfigError) else f"{change.file.path}: {fault}"
        output.remark(f"{cause}. The file is left untouched")
        return False
    _say(f"Changed {change.file.path}")
    screen.draw(screen.text(f"  backup: {backup}", "dim"), wrap=False)
    return True


def _say(words: str) -> None:
    screen.draw(screen.text(words), wrap=False)
