"""Whether a port is free, and who has it."""

import contextlib
import errno
import socket

import psutil

from onceward.config import ConfigError
from onceward.config.command_line import own_command
from onceward.doctor.findings import Finding, fault, ok


def check(address: str) -> Finding:
    """Whether `serve --http ADDRESS` could listen. Raises ConfigError."""
    host, _, digits = address.rpartition(":")
    host = host.strip("[]") or "127.0.0.1"
    if not (digits.isascii() and digits.isdigit() and len(digits) < 6 and int(digits) < 65536):
        raise ConfigError(f"--http takes a port, or a host and a port, not {address!r}")
    port, family = int(digits), socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            cause = f"Nothing can listen on {host}:{port}: {error.strerror}"
            return fault("cannot_listen", cause, "Give an address of this machine, and a high port")
        with contextlib.suppress(psutil.Error):
            if (process := _listener(port)) and own_command(process.cmdline()):
                return ok("port", f"Onceward listens on it already, as process {process.pid}")
        cause = f"{host}:{port} is in use, by {holder(port) or 'a process that you cannot see'}"
        return fault("port_in_use", cause, "Stop that process, or choose another port")
    return ok("port", f"{host}:{port} is free")


def holder(port: int) -> str | None:
    with contextlib.suppress(psutil.Error):
        if process := _listener(port):
            return f"{process.name()} (process {process.pid})"
    return None


def _listener(port: int) -> psutil.Process | None:
    for each in psutil.net_connections("tcp"):
        if each.status == psutil.CONN_LISTEN and each.pid and each.laddr[1:] == (port,):
            return psutil.Process(each.pid)
    return None
