"""Why a server that is a command does not start, or does not behave."""

import collections
import os
import re
import shutil
from pathlib import Path

from onceward.config.command_line import own_words
from onceward.core.text import masked, one_line
from onceward.doctor import ports
from onceward.doctor.findings import Finding, Level, fault
from onceward.doctor.launches import Launch
from onceward.protocol import jsonrpc
from onceward.protocol.framing import Oversized
from onceward.upstream.stdio import Stdio

_PORT_TAKEN = r"(?i)EADDRINUSE|address already in use|only one usage of each socket address"
_NO_INTERPRETER = r"env: \W?([\w.-]+)\W?: No such file"
_SERVES_HTTP = r"(?i)\b(listening|running|serving|started)\b.*(https?://|\bport \d)"


class RecordingStdio(Stdio):
    """Keeps what the server writes besides MCP."""

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch.server, launch.max_message, launch.inherited)
        self.noise: collections.deque[str] = collections.deque(maxlen=200)
        self.stderr: collections.deque[str] = collections.deque(maxlen=200)

    def _receive(self, line: bytes | Oversized) -> None:
        if isinstance(line, bytes) and isinstance(jsonrpc.parse(line), jsonrpc.Malformed):
            self._keep(self.noise, line)
        super()._receive(line)

    def _log(self, line: bytes | Oversized) -> None:
        if isinstance(line, bytes):
            self._keep(self.stderr, line)
        super()._log(line)

    def _keep(self, lines: collections.deque[str], line: bytes) -> None:
        if text := masked(line.decode(errors="replace"), self._settings.secrets).strip():
            lines.append(one_line(text, 200))


def cannot_start(command: str, path: str, folder: str | None, starter: str) -> Finding | None:
    if folder and not os.path.isdir(folder):  # noqa: PTH112 (Path raises for some names.)
        cause = f"Its working folder {folder} does not exist"
        return fault("folder_missing", cause, "Create the folder, or correct `cwd`")
    program = str(Path(folder or "", command).absolute()) if os.sep in command else command
    if shutil.which(program, path=path):
        return None
    first, *rest = command.split() or [""]
    if rest and shutil.which(first):  # The rest may hold a secret.
        cause = f"The command has arguments in it, after `{first}`"
        return fault("command_missing", cause, "Give the program alone, and the rest as `args`")
    if os.sep not in command:
        return _not_on_path(command, path, starter)
    if os.path.isfile(program):  # noqa: PTH113
        return fault("command_missing", f"{program} may not be run", "Run `chmod +x` on it")
    return fault("command_missing", f"There is no program {program}", "Correct the command's path")


def _not_on_path(command: str, path: str, starter: str) -> Finding:
    cause = f"`{command}` is not on the PATH that it gets from {starter}: {path}"
    if (found := shutil.which(command)) is None:
        return fault("command_missing", cause, f"Install `{command}`, or correct the command")
    wider = f"{Path(found).parent}{os.pathsep}{path}"
    fix = f"Your shell finds it at {found}. In the server's `env`, set PATH to {wider}"
    return fault("command_missing", cause, fix)


def search_path(launch: Launch) -> str:
    return {**launch.inherited, **launch.server.env}.get("PATH", os.defpath)


def explain(launch: Launch, failure: Exception, recorded: RecordingStdio) -> Finding:
    """For a server that was started, and did not get through the handshake."""
    lines = [*recorded.stderr, *recorded.noise]
    if taken := _first(_PORT_TAKEN, lines):
        port = re.search(r"(?:port |[:,] ?)(\d{2,5})\W*(?:$|\))", taken.string)
        holder = ports.holder(int(port[1])) if port else None
        cause = f"It cannot listen, since its port is in use: {taken.string}"
        fix = f"Stop {holder or 'what holds the port'}, or give the server another port"
        return fault("port_in_use", cause, fix)
    if missing := _first(_NO_INTERPRETER, lines):
        return _not_on_path(missing[1], search_path(launch), launch.starter)
    if not isinstance(failure, TimeoutError):
        fix = "Run its command in a terminal. If it works there, put its variables in `env`"
        if own_words([launch.server.command, *launch.server.args]):
            fix = "It is a bundled server. Do as it says, or correct its `root` or `args`"
        return fault("crash", f"It failed at its start: {failure}", fix)
    if serving := _first(_SERVES_HTTP, lines):
        cause = f"It does not answer on stdio, and seems to serve HTTP: {serving.string}"
        return fault("wrong_transport", cause, "Start it in its stdio mode, or give its `url`")
    fix = "See that it is an MCP server, and asks nothing. If it is slow, raise `start_within`"
    return fault("no_answer", f"It started, but {failure}", fix)


def noise(launch: Launch, recorded: RecordingStdio) -> Finding | None:
    if not recorded.noise:
        return None
    cause = f"It writes text that is not MCP to stdout, such as: {recorded.noise[0]}"
    harm = "Onceward skips whole lines of it" if launch.is_protected else "Some clients stop at it"
    level = Level.WARNING if launch.is_protected else Level.FAULT
    return Finding(level, "stdout_noise", cause, f"Make it log to stderr. {harm}")


def _first(pattern: str, lines: list[str]) -> re.Match[str] | None:
    return next((found for line in lines if (found := re.search(pattern, line))), None)
