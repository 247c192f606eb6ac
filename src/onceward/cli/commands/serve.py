"""`onceward wrap` and `onceward serve`."""

import argparse
import asyncio
import contextlib
import gc
import logging
import math
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from msgspec import structs

from onceward import config, system
from onceward.cli import SERVING_COMMANDS, run_async
from onceward.cli.logs import log_requests, log_to_stderr
from onceward.cli.stand_in import StandIn, run_behind_stand_in
from onceward.concurrency import Background
from onceward.config import ConfigError, Settings
from onceward.config.loading import for_stdio_client, load_servers, with_guard, with_operation_tool
from onceward.config.locations import anchored, find_config
from onceward.core.hosts import is_loopback
from onceward.ledger import LedgerError
from onceward.node import open_node
from onceward.telemetry.tracing import exporting_spans
from onceward.upstream import trace

log = logging.getLogger(__name__)


class _CannotListen(Exception):
    pass


def main(command: str, arguments: list[str]) -> int:
    parser = _parser(command)
    options = parser.parse_args(arguments)
    if options.http and (options.outlive_client or options.client_timeout):
        parser.error("--outlive-client and --client-timeout are for stdio, not --http")
    run = partial(_run, command, options)
    return run_behind_stand_in(run) if options.outlive_client else run(None)


def _run(command: str, options: argparse.Namespace, stand_in: StandIn | None) -> int:
    hangups = Hangups()
    log_to_stderr(as_json=options.log_json)
    try:
        settings = _read(command, options)
        if options.trace:
            trace.switch_on(settings)
        listener = _listen(options.http, settings, options.allow_remote) if options.http else None
        run_async(_serve(command, settings, options, listener, hangups, stand_in))
    except (ConfigError, LedgerError, _CannotListen) as fault:
        log.error("%s", fault)
        return 2 if isinstance(fault, ConfigError) else 1
    return 0


def _parser(command: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"onceward {command}", description=SERVING_COMMANDS[command], allow_abbrev=False
    )
    add = parser.add_argument
    add("--http", metavar="[HOST:]PORT", help="speak HTTP at /mcp instead of stdio")
    add("--allow-remote", action="store_true", help="listen beyond loopback even without [auth]")
    add("--config", metavar="FILE", type=Path, help="onceward.toml, or a client's own file")
    add("--ledger", metavar="PATH", help="the ledger, by default in the user's state folder")
    add("--guard", metavar="KIND", help="careful, exact, or auto: careful if a model calls")
    add("--operation-tool", metavar="NAME", help='a name for onceward_operation, or "off"')
    add("--client-timeout", metavar="TIME", help="how long the client's entry lets a call take")
    add("--outlive-client", action="store_true", help="finish sent writes if the client kills us")
    add("--trace", action="store_true", help="log every message to stderr, with secrets masked")
    add("--log-json", action="store_true", help="log in JSON lines, with one for each call")
    if command == "wrap":
        parser.usage = "onceward wrap [OPTIONS] -- COMMAND…\n       onceward wrap [OPTIONS] URL"
        add("--name", help="the server's name in the ledger; takes the settings of [servers.NAME]")
        add("--answer-within", metavar="TIME", help='when a receipt is given, "auto" or "off"')
        add("--deadline", metavar="TIME", help="when a call is given up")
        add("--start-within", metavar="TIME", help="how long the server may take to start")
        add("--transport", metavar="KIND", help="sse or streamable, for a URL; by default detected")
        add("--preset", metavar="NAME", help="ready-made rules for a well-known server")
        add("--header", metavar="'NAME: VALUE'", action="append", default=[], help="send to a URL")
        add("target", nargs="*", help="the server's command line, or its URL")
    return parser


def _read(command: str, options: argparse.Namespace) -> Settings:
    # Remember the path, so that a reload never falls back on another file if this one goes missing.
    options.config = find_config(options.config, search_cwd=command == "serve")
    settings = _settings(command, options)
    if options.guard is not None:
        settings = with_guard(settings, options.guard)
    if options.operation_tool is not None:
        settings = with_operation_tool(settings, options.operation_tool)
    if not options.http:
        settings = for_stdio_client(settings, options.client_timeout)
        settings = structs.replace(settings, outlives_client=options.outlive_client)
    return anchored(settings, options.config)


def _read_again(command: str, options: argparse.Namespace) -> Settings:
    if (file := options.config) and not os.path.isfile(file):  # noqa: PTH113
        raise ConfigError(f"{file} is missing, or is no file that can be read twice")
    return _read(command, options)


def _settings(command: str, options: argparse.Namespace) -> Settings:
    if command == "wrap":
        return config.load_wrapped(
            options.config,
            target=options.target,
            name=options.name,
            headers=options.header,
            answer_within=options.answer_within,
            deadline=options.deadline,
            preset=options.preset,
            transport=options.transport,
            start_within=options.start_within,
        )
    return load_servers(options.config)


def _listen(address: str, settings: Settings, allow_remote: bool) -> socket.socket:
    host, _, port = address.rpartition(":")
    host = host.strip("[]") or "127.0.0.1"
    if not (port.isascii() and port.isdigit() and len(port) < 6 and int(port) < 65536):
        raise ConfigError(
            f"--http takes a port, or a host and a port such as 127.0.0.1:8000, not {address!r}"
        )
    check_exposure(host, settings, allow_remote=allow_remote)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, int(port)), family=family, backlog=2048)
    except OSError as fault:
        cause = os.strerror(fault.errno) if fault.errno and fault.errno > 0 else fault
        raise _CannotListen(f"Cannot listen on {host}:{port}: {cause}") from None


def check_exposure(host: str, settings: Settings, *, allow_remote: bool) -> None:
    if is_loopback(host):
        return
    if settings.auth is None:
        danger = f"Anyone who can reach {host} could call your tools"
        if not allow_remote:
            raise ConfigError(f"{danger}. Set up [auth], or give --allow-remote if you mean it")
        log.warning("NO AUTHENTICATION. %s, and read each other's results", danger)
    elif settings.tls is None:
        log.warning("Tokens reach %s unencrypted. Set up [tls], unless a proxy does TLS", host)


async def _serve(
    command: str,
    settings: Settings,
    options: argparse.Namespace,
    listener: socket.socket | None,
    hangups: "Hangups",
    stand_in: StandIn | None,
) -> None:
    exit_when_out_of_memory()
    stop = asyncio.Event()
    system.on_stop_signal(stop.set)
    if stand_in:
        stand_in.watch(stop)
    role = f"{command} --http {listener.getsockname()[1]}" if listener else command
    location = config.ledger_location(options.ledger)
    async with (
        exporting_spans() as observers,
        open_node(settings, location, role, merges=command == "serve") as node,
    ):
        node.keep_house()
        node.engine.observers += observers
        if options.log_json:
            log_requests(node.engine)
        hangups.handle(lambda: node.reload(partial(_read_again, command, options)), stop)
        if listener:
            from onceward.cli.commands.console import mount_console
            from onceward.front.http.server import serve_http

            _tune_interpreter()
            mount = partial(mount_console, node, options.ledger)
            await serve_http(node.mcp_server, listener, stop, mount, node.on_reload)
        else:
            from onceward.front.stdio import serve_stdio

            _tune_interpreter()
            await serve_stdio(node.mcp_server, stop, lambda: bool(stand_in and stand_in.is_gone))


def _tune_interpreter() -> None:
    gc.freeze()  # What is loaded by now stays.
    # A whole batch waits while the commit thread waits for the interpreter, by default for 5 ms.
    sys.setswitchinterval(0.0001)


LOOK_EVERY = 0.5


class Hangups:
    """Handles SIGHUP, which asks for a reload but is also what a closing terminal sends.

    Create it early: from then on the signal does not kill, and one that comes during start-up is
    acted on afterwards.
    """

    def __init__(self) -> None:
        self._came_at = -math.inf
        self._follows_terminal, self._tasks = False, Background()
        if sys.platform != "win32":
            is_nohup = signal.signal(signal.SIGHUP, self._note) is signal.SIG_IGN
            self._follows_terminal = not is_nohup and system.has_terminal()

    def _note(self, *_: object) -> None:
        self._came_at = time.monotonic()

    def handle(self, reload: Callable[[], None], stop: asyncio.Event) -> None:
        """For as long as the running loop lasts."""

        def signalled() -> None:
            self._note()
            if not stop.is_set():
                reload()

        loop = asyncio.get_running_loop()
        if sys.platform != "win32":
            loop.add_signal_handler(signal.SIGHUP, signalled)
        if self._came_at > -math.inf:
            loop.call_soon(signalled)
        if self._follows_terminal:
            self._tasks.start(self._stop_with_terminal(stop))

    async def _stop_with_terminal(self, stop: asyncio.Event) -> None:
        """Stops the gateway if the terminal is gone and a SIGHUP came just before or after."""
        seen_at = -math.inf
        while system.has_terminal():
            seen_at = time.monotonic()
            await asyncio.sleep(LOOK_EVERY)
        await asyncio.sleep(LOOK_EVERY)
        if self._came_at > seen_at - 2 * LOOK_EVERY:
            stop.set()


_LAST_WORDS = (
    b"onceward: Out of memory, so the gateway exits. Its ledger is intact."
    b" Give it more memory, or lower max_message\n"
)


def exit_when_out_of_memory() -> None:
    """Exits on an uncaught MemoryError. Without the failed thread or task, calls would hang."""
    report_thread = threading.excepthook

    def on_thread_fault(failure: threading.ExceptHookArgs) -> None:
        if isinstance(failure.exc_value, MemoryError):
            _exit()
        report_thread(failure)

    def on_loop_fault(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if isinstance(context.get("exception"), MemoryError):
            _exit()
        loop.default_exception_handler(context)

    threading.excepthook = on_thread_fault
    asyncio.get_running_loop().set_exception_handler(on_loop_fault)


def _exit() -> NoReturn:
    """An orderly stop needs memory too, and the ledger is made to survive a crash."""
    with contextlib.suppress(OSError):
        if select.select([], [2], [], 1)[1]:  # A full pipe must not keep the process alive.
            os.write(2, _LAST_WORDS)
    os._exit(1)
