"""How an installed entry starts Onceward: the program, its files, and its way to the network."""

import os
import shutil
import sys
from pathlib import Path
from urllib.parse import urlsplit

from onceward.config.clients.entries import Entry
from onceward.config.locations import expand_home, find_config, ledger_location
from onceward.core.hosts import is_loopback

# Python's own variables are ignored, since a packaged client may leak a PYTHONHOME of its own.
AS_MODULE = ["-E", "-P", "-m", "onceward"]

_PROXIES = ("HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY", "NO_PROXY")
_PROXIES_IN_ANY_CASE = (*_PROXIES, *map(str.lower, _PROXIES))
_AUTHORITIES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS")
NETWORK_VARIABLES = (*_PROXIES_IN_ANY_CASE, *_AUTHORITIES)


class LeftAlone(Exception):
    """Why an entry is not changed, in words that follow its name."""


def program(entry: Entry) -> list[str]:
    """The command line by which a client is to start this Onceward. Raises LeftAlone."""
    if entry.file.project:
        # These are meant for the server, but would reach the gateway's own Python first.
        if clash := next((n for n in ("PYTHONHOME", "PYTHONPATH") if n in entry.env), None):
            raise LeftAlone(f"its {clash} would also apply to Onceward")
        if not shutil.which("onceward", path=entry.filled().env.get("PATH")):
            raise LeftAlone(
                "a shared file can name no path of this machine, and `onceward` is not on PATH"
            )
        return ["onceward"]
    if "archive-v0" in Path(sys.executable).parts:
        raise LeftAlone("this Onceward runs from uv's cache; give it to `uv tool install` first")
    return [sys.executable, *AS_MODULE]


def location_flags(entry: Entry) -> list[str]:
    """`--ledger` and `--config` for this shell's variables, which a client may not pass on."""
    if entry.file.project:
        return []
    flags = []
    if ledger := unredirected_ledger(entry):
        flags += ["--ledger", ledger]
    elif _chosen_by_shell(entry, "ONCEWARD_LEDGER", "XDG_STATE_HOME"):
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


def is_redirected(entry: Entry, ledger: str) -> bool:
    """Whether Windows would give this entry a private copy of the ledger, which no shell sees.

    That happens to new files under AppData, for whatever Claude Desktop's package starts.
    """
    local = os.environ.get("LOCALAPPDATA")
    if not (local and entry.client.name == "claude-desktop"):
        return False
    folders = filter(None, (local, os.environ.get("APPDATA")))
    is_inside = any(Path(ledger).absolute().is_relative_to(folder) for folder in folders)
    return is_inside and "://" not in ledger and any(Path(local).glob("Packages/Claude_*"))


def unredirected_ledger(entry: Entry) -> str | None:
    """A ledger outside AppData, if the entry names none and this shell's would be redirected."""
    if entry.ledger or "ONCEWARD_LEDGER" in entry.env:
        return None
    if not is_redirected(entry, ledger_location(None)):
        return None
    return str(Path(expand_home("~"), ".onceward", "ledger.db"))


def network_variables(entry: Entry, url: str) -> list[str]:
    """This shell's variables that count for reaching `url`, and that the entry would not get."""
    if entry.client.passes_all:
        return []
    try:
        parts = urlsplit(url)
    except ValueError:
        return []
    names = [*(() if is_loopback(parts.hostname or "") else _PROXIES_IN_ANY_CASE)]
    names += () if parts.scheme == "http" else _AUTHORITIES
    passed = entry.fields.get(entry.form.passed_on or "")
    has = [*entry.env, *(passed if isinstance(passed, list) else ())]
    # On Windows a variable answers to its name in any case, but is listed only once.
    return [
        name for name, value in os.environ.items() if value and name in names and name not in has
    ]


def network_env(entry: Entry, url: str) -> dict[str, str]:
    """What `env` needs for the gateway to reach `url` as the client did. Raises LeftAlone."""
    env, reference = {}, entry.client.reference
    for name in network_variables(entry, url):
        value = os.environ[name]
        is_secret = name not in _AUTHORITIES and "@" in value
        if not (is_secret or entry.file.project):
            env[name] = str(Path(value).absolute()) if name in _AUTHORITIES else value
        elif reference:
            env[name] = reference.replace("NAME", name)
        else:
            cause = "holds a password" if is_secret else "is this machine's own"
            raise LeftAlone(f"{entry.file.title} would not pass on {name}, which {cause}")
    return env


def _chosen_by_shell(entry: Entry, *variables: str) -> bool:
    return any(map(os.environ.get, variables)) and not entry.env.keys() & set(variables)


def _has_password(url: str) -> bool:
    return ":" in url.partition("://")[2].rpartition("@")[0]
