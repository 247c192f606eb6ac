"""Where the configuration, the files that it names and the ledger are."""

import os
import sys
from pathlib import Path

from msgspec import structs

from onceward.config.errors import ConfigError
from onceward.config.settings import Settings

FILE_NAME = "onceward.toml"


def find_config(given: Path | None, *, search_cwd: bool) -> Path | None:
    if named := given or os.environ.get("ONCEWARD_CONFIG"):
        return Path(expand_home(str(named)))
    candidates = [Path(FILE_NAME)] if search_cwd else []
    if own := user_config():
        candidates.append(own)
    # A broken link counts as found: ignoring it would drop the user's rules in silence.
    return next((path for path in candidates if os.path.lexists(path)), None)


def user_config() -> Path | None:
    """Where the user's own file is, or would be."""
    folder = _user_folder("XDG_CONFIG_HOME", ".config", "APPDATA")
    return folder and folder / FILE_NAME


def ledger_location(given: str | None) -> str:
    """A path or a database URL. Nothing is created."""
    if named := given or os.environ.get("ONCEWARD_LEDGER"):
        return expand_home(named)
    return str(state_folder() / "ledger.db")


def is_ledger_named(given: str | None) -> bool:
    return bool(given or os.environ.get("ONCEWARD_LEDGER"))


def state_folder() -> Path:
    if folder := _user_folder("XDG_STATE_HOME", ".local/state", "LOCALAPPDATA"):
        return folder
    raise ConfigError("there is no home folder to keep the ledger in: give --ledger")


def expand_home(path: str) -> str:
    """Expands `~`, since clients start us with no shell. Unlike `Path`, it leaves a URL intact."""
    return os.path.expanduser(for_the_system(path))  # noqa: PTH111


def for_the_system(text: str) -> str:
    """An ASCII locale has no way of its own to spell an accent, so there it becomes UTF-8."""
    is_ascii = sys.getfilesystemencoding() == "ascii"
    return os.fsdecode(text.encode(errors="surrogateescape")) if is_ascii else text


def _user_folder(xdg_variable: str, under_home: str, windows_variable: str) -> Path | None:
    bases = [os.environ.get(xdg_variable, "")]
    if sys.platform == "win32":
        bases.append(os.environ.get(windows_variable, ""))
    elif sys.platform == "darwin":
        under_home = "Library/Application Support"
    bases.append(expand_home(f"~/{under_home}"))
    return next((Path(base, "onceward") for base in bases if Path(base).is_absolute()), None)


def anchored(settings: Settings, config_file: Path | None) -> Settings:
    """Resolves the paths in `[auth]` and `[tls]` against the configuration's own folder."""
    folder = (config_file.parent if config_file else Path()).absolute()

    def anchor(path: Path | None) -> Path | None:
        return path and folder / expand_home(str(path))

    auth, tls = settings.auth, settings.tls
    return structs.replace(
        settings,
        auth=auth and structs.replace(auth, tokens=anchor(auth.tokens)),
        tls=tls and structs.replace(tls, certificate=anchor(tls.certificate), key=anchor(tls.key)),
    )
