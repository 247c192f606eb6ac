"""The command line by which a client is to start this Onceward."""

import os
import shutil
import sys
from pathlib import Path

from onceward.config.locations import find_config, ledger_location
from onceward.install.entries import Entry


class LeftAlone(Exception):
    """Why an entry is not changed, in words that follow its name."""


def program(entry: Entry) -> list[str]:
    """Raises LeftAlone."""
    # These are meant for the server, but would reach the gateway's own Python first.
    clash = next((name for name in ("PYTHONHOME", "PYTHONPATH") if name in entry.env), None)
    if entry.file.project:
        if clash:
            raise LeftAlone(f"its {clash} would also apply to Onceward")
        if not shutil.which("onceward", path=entry.filled().env.get("PATH")):
            raise LeftAlone(
                "a shared file can name no path of this machine, and `onceward` is not on PATH"
            )
        return ["onceward"]
    if "archive-v0" in Path(sys.executable).parts:
        raise LeftAlone("this Onceward runs from uv's cache; give it to `uv tool install` first")
    script = shutil.which("onceward", path=Path(sys.executable).parent)
    return [script] if script and not clash else [sys.executable, "-E", "-P", "-m", "onceward"]


def locations(entry: Entry) -> list[str]:
    """`--ledger` and `--config` flags for what this shell's variables select. A client may drop
    those.
    """
    if entry.file.project:
        return []
    flags = []
    if _chosen_by_shell(entry, "ONCEWARD_LEDGER", "XDG_STATE_HOME"):
        ledger = ledger_location(None)
        if "://" not in ledger:
            flags += ["--ledger", str(Path(ledger).absolute())]
        elif "password=" in ledger or _has_password(ledger):
            raise LeftAlone("the ledger's URL holds a password; set ONCEWARD_LEDGER in its `env`")
        else:
            flags += ["--ledger", ledger]
    if _chosen_by_shell(entry, "ONCEWARD_CONFIG", "XDG_CONFIG_HOME"):
        config = find_config(None, search_cwd=False)
        flags += ["--config", str(config.absolute())] if config and config.exists() else []
    return flags


def _chosen_by_shell(entry: Entry, *variables: str) -> bool:
    return any(map(os.environ.get, variables)) and not entry.env.keys() & set(variables)


def _has_password(url: str) -> bool:
    return ":" in url.partition("://")[2].rpartition("@")[0]
