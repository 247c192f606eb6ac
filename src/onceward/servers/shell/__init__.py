"""The shell server: runs commands, and shows the files under its root and the machine's load."""

import sys
from collections.abc import Sequence
from pathlib import Path

from onceward.servers.root import Root


def serve(root: Path, allow: Sequence[str] = (), sandbox: bool = False) -> None:
    """Serves on stdio until the client leaves. Raises `ValueError` if it cannot start."""
    if sys.platform == "win32":
        raise ValueError("the shell server needs Linux or macOS; on Windows, run it in WSL")
    import anyio

    from onceward.servers.folders import state_folder
    from onceward.servers.shell.launch import Launcher
    from onceward.servers.shell.runner import Runner
    from onceward.servers.shell.sandbox import Sandbox

    place = Root(root)
    try:
        state = state_folder("shell", place)
        launcher = Launcher(place, allow, Sandbox(place, state) if sandbox else None)
        runner = Runner(launcher, state)
    except OSError as fault:
        raise ValueError(f"the shell server cannot keep its receipts: {fault}") from None
    # The SDK is slow to load, so a bad flag is refused first.
    from onceward.servers.shell.server import ShellServer

    anyio.run(ShellServer(place, launcher, runner).serve)
