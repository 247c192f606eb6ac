"""What is on PATH. No command is ever run to learn about it: not all of them honour `--help`."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from onceward.servers.shell.shapes import (
    Command,
    CommandPage,
    DescribeCommand,
    Description,
    ListCommands,
    Refusal,
    printable,
)

_MANUAL_PAGE = 8000
_STYLING = re.compile(r".\x08|\x1b\[[0-9;]*m")


def _folders() -> list[str]:
    """A relative entry would mean something else in each `cwd`."""
    return [folder for folder in os.get_exec_path() if folder.startswith("/")]


def find(name: str) -> str | None:
    return shutil.which(name, path=os.pathsep.join(_folders()))


def on_path() -> dict[str, str]:
    found: dict[str, str] = {}
    for folder in _folders():
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if entry.name not in found and os.access(entry, os.X_OK) and entry.is_file():
                    found[entry.name] = entry.path
    return found


def search(available: Mapping[str, str], request: ListCommands) -> CommandPage:
    query = request.query.casefold()
    names = [name for name in available if query in name.casefold()]
    names.sort(key=lambda name: (not name.casefold().startswith(query), name))
    end = request.offset + request.limit
    return CommandPage(
        commands=[
            Command(name=printable(name), path=printable(available[name]))
            for name in names[request.offset : end]
        ],
        total=len(names),
        next_offset=end if end < len(names) else None,
    )


def describe(available: Mapping[str, str], request: DescribeCommand) -> Description:
    if request.name not in available:
        raise Refusal(f"{request.name!r} is not among the commands that `list_commands` gives")
    path = Path(available[request.name])
    manual, end = _manual(path.name), request.offset + _MANUAL_PAGE
    return Description(
        name=request.name,
        path=printable(str(path)),
        real_path=printable(os.path.realpath(path)),
        interpreter=_interpreter(path),
        manual=manual[request.offset : end] if manual else None,
        next_offset=end if end < len(manual) else None,
    )


def _interpreter(path: Path) -> str | None:
    with suppress(OSError), path.open("rb") as file:
        if (line := file.readline(256)).startswith(b"#!"):
            return line[2:].decode(errors="replace").strip()
    return None


def _manual(name: str) -> str:
    # Not from PATH, where a command may have put a `man` to get past the sandbox or allow list.
    if not (man := shutil.which("man", path=os.defpath)):
        return ""
    env = {**os.environ, "PATH": os.defpath, "MANPAGER": "cat", "MANWIDTH": "100"}
    with suppress(OSError, subprocess.SubprocessError):
        argv = [man, "--", name]
        shown = subprocess.run(
            argv, input=b"", capture_output=True, env=env, timeout=15, check=True
        )
        page = _STYLING.sub("", shown.stdout.decode(errors="replace"))
        # On a system without manuals, `man` may be a stub that prints a notice.
        return page if name.casefold() in page.partition("\n")[0].casefold() else ""
    return ""
