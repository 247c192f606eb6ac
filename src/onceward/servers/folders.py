"""Where a server keeps what it stores."""

import hashlib
import os
import re
import sys
from pathlib import Path

from onceward.servers.root import Root


def state_folder(server: str, root: Root) -> Path:
    """An owner-only folder for this server and this root, made if it is missing.

    It is under the root only if the root holds the user's whole state folder.
    """
    name = re.sub(r"[^A-Za-z0-9_-]", "", root.path.name)[:40] or "root"
    digest = hashlib.sha256(os.fsencode(root.path)).hexdigest()[:16]
    folder = _user_state_folder()
    for part in ("onceward", "servers", server, f"{name}-{digest}"):
        folder /= part
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def _user_state_folder() -> Path:
    bases = [os.environ.get("XDG_STATE_HOME", "")]
    if sys.platform == "win32":
        bases.append(os.environ.get("LOCALAPPDATA", ""))
    under_home = "Library/Application Support" if sys.platform == "darwin" else ".local/state"
    bases.append(os.path.expanduser(f"~/{under_home}"))  # noqa: PTH111
    for base in map(Path, bases):
        if base.is_absolute():
            return base
    raise ValueError("there is no home folder to keep the server's state in: set XDG_STATE_HOME")
