"""Decides whether a request may run, and as which program."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from onceward.servers.root import OutsideRoot, Root
from onceward.servers.shell import commands
from onceward.servers.shell.sandbox import Sandbox
from onceward.servers.shell.shapes import Refusal, Run


@dataclass(frozen=True, slots=True)
class Launch:
    program: str
    argv: list[str]
    env: dict[str, str]
    cwd: str
    options: bytes = b""  # For the program to read from `keeper.OPTIONS_DESCRIPTOR`.


class Launcher:
    def __init__(self, root: Root, allow: Sequence[str], sandbox: Sandbox | None) -> None:
        self._root, self.sandbox = root, sandbox
        self.shell = commands.find("bash") or "/bin/sh"
        # Found once, so that a file which a command puts on PATH cannot take an allowed name.
        self.allowed = {name: _find_allowed(name) for name in allow}

    def available(self) -> dict[str, str]:
        return self.allowed or commands.on_path()

    def prepare(self, request: Run) -> Launch:
        cwd = self._folder(request.cwd)
        added = {"PWD": cwd, **request.env}
        argv = request.argv or [self.shell, "-c", "--", request.command or ""]
        env = {**os.environ, **added}
        program = self._allowed_program(request) if self.allowed else _find(argv[0], cwd, env)
        if not self.sandbox:
            return Launch(program, argv, env, cwd)
        # bwrap itself runs outside the sandbox, so the caller's variables must not reach it.
        argv, options = self.sandbox.around([program, *argv[1:]], cwd, added)
        return Launch(argv[0], argv, dict(os.environ), cwd, options)

    def _folder(self, cwd: str) -> str:
        try:
            folder = self._root.resolve(cwd)
        except OutsideRoot as fault:
            raise Refusal(f"cwd: {fault}") from None
        if not os.path.isdir(folder):  # noqa: PTH112 (`is_dir` raises for a name that is too long)
            raise Refusal(f"cwd: {cwd!r} is not a folder")
        return str(folder)

    def _allowed_program(self, request: Run) -> str:
        names = ", ".join(self.allowed)
        if request.argv is None:
            raise Refusal(f"shell text is refused under an allow list. Give `argv` with: {names}")
        if request.env:
            raise Refusal("`env` is refused under an allow list, since it can name code to run")
        name = request.argv[0]
        if name not in self.allowed and name not in self.allowed.values():
            raise Refusal(f"{name!r} is not on the allow list: {names}")
        return self.allowed.get(name, name)


def _find_allowed(name: str) -> str:
    found = shutil.which(Path(name).expanduser().absolute()) if "/" in name else commands.find(name)
    if not found:
        raise ValueError(f"--allow {name!r} names no program: give one name or path, no arguments")
    return str(found)


def _find(name: str, cwd: str, env: dict[str, str]) -> str:
    """As a shell in `cwd` would."""
    for folder in [""] if "/" in name else os.get_exec_path(env):
        if found := shutil.which(str(Path(cwd, folder, name))):
            return found
    raise Refusal(f"{name!r} was not found, or is not executable")
