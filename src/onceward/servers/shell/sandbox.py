"""Confines commands with bwrap. If that cannot be done, the server does not start."""

import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from onceward.servers.root import Root
from onceward.servers.shell import commands
from onceward.servers.shell.keeper import OPTIONS_DESCRIPTOR


class Sandbox:
    def __init__(self, root: Root, state: Path) -> None:
        bwrap = commands.find("bwrap")
        if not bwrap:
            raise ValueError("--sandbox needs bwrap (bubblewrap, for Linux), which is not on PATH")
        for trusted in (*map(Path, (bwrap, sys.prefix, sys.base_prefix, __file__)), state):
            # Each step on the way counts, since a command could put a link there.
            if any(
                step.resolve().is_relative_to(root.path) for step in (trusted, *trusted.parents)
            ):
                raise ValueError(
                    f"--sandbox cannot hold: a command could rewrite {trusted}, "
                    "which is under the root and is used outside the sandbox"
                )
        self._argv = [
            bwrap,
            *("--unshare-all", "--die-with-parent", "--new-session"),
            *("--cap-drop", "ALL"),  # Or root could mount the rest writable again.
            *("--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"),
            *("--tmpfs", "/tmp", "--tmpfs", "/run"),  # Where the sockets of services are.
            *("--bind", str(root.path), str(root.path)),
            *("--tmpfs", str(state.resolve())),  # What other commands printed.
        ]
        self._try(root)

    def around(self, argv: list[str], cwd: str, env: Mapping[str, str]) -> tuple[list[str], bytes]:
        """A command line, and further options that stay off it because they may hold secrets."""
        options = ["--chdir", cwd]
        for name, value in env.items():
            options += ["--setenv", name, value]
        hidden = b"".join(os.fsencode(option) + b"\0" for option in options)
        return [*self._argv, "--args", str(OPTIONS_DESCRIPTOR), "--", *argv], hidden

    def _try(self, root: Root) -> None:
        trial = [*self._argv, "--chdir", str(root.path), "--", "/bin/sh", "-c", ":"]
        try:
            ran = subprocess.run(trial, input=b"", capture_output=True, timeout=30, check=False)
        except (OSError, subprocess.TimeoutExpired) as fault:
            raise ValueError(f"--sandbox does not work here: {fault}") from None
        if ran.returncode:
            reason = ran.stderr.decode(errors="replace").strip() or f"exit code {ran.returncode}"
            raise ValueError(f"--sandbox does not work here: {reason}")
