"""From a file and the command line to Settings."""

import logging
import os
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from msgspec import structs

from onceward.config import ready_made, schema, values
from onceward.config.clients import servers as clients
from onceward.config.clients.source import Source
from onceward.config.command_line import derive_name, is_url, own_command, variable_in
from onceward.config.errors import ConfigError, Invalid, Place, nearest
from onceward.config.kinds import Reader, Value, parse, table
from onceward.config.locations import expand_home, find_config
from onceward.config.secrets import find_secrets
from onceward.config.settings import ServedPlans, ServerSettings, Settings, overlay
from onceward.core import model_clients
from onceward.core.model_clients import Patience
from onceward.core.operation import PLAN_SERVER, Effect
from onceward.core.policy import Limits, Policy, Rule
from onceward.protocol.mcp import NEW, OLD

FUNCTION_SERVER = "python-functions"

log = logging.getLogger(__name__)


def load(
    path: Path | None,
    *,
    search_cwd: bool = True,
    wrapped: Container[str] = (),
    left_out: Callable[[str], None] = log.warning,
    with_functions: bool = False,
) -> Settings:
    """Every configured server. With no file there are none. Raises ConfigError.

    `wrapped` names servers whose table may hold only rules for `wrap`. Such a table is skipped.
    `left_out` is told of each entry in a client's file that only the client can start.
    """
    file = _File(find_config(path, search_cwd=search_cwd))
    servers, unusable = [], []
    with file.explained():
        for name in file.entries:
            try:
                entry = file.entry(name)
                if entry is None:
                    continue
                if file.is_clients:
                    clients.check_variables(entry, file.place(name))
            except clients.OnlyInClient as fault:
                unusable.append(fault)
                continue
            if name in wrapped and entry.keys().isdisjoint(_STARTS):
                continue
            server = file.server(name, entry, {})
            own = own_command([server.command, *server.args])
            if own and own[0] == "serve" and not any(w.startswith("--config") for w in own):
                cause = "`onceward serve` would read this file and start itself without end"
                raise Invalid(file.place(name), cause)
            servers.append(server)
        if unusable and not servers:
            raise unusable[0]
        plans, functions = file.plans(), file.functions() if with_functions else None
    for each in unusable:
        left_out(f"{file.document.explain(each)}, so this server is left out")
    gateway = pick(file.top, schema.GATEWAY)
    return Settings(servers=tuple(servers), plans=plans, functions=functions, **gateway)


def load_wrapped(
    path: Path | None,
    *,
    target: Sequence[str],
    name: str | None,
    headers: Sequence[str],
    answer_within: str | None,
    deadline: str | None,
    preset: str | None = None,
    transport: str | None = None,
    start_within: str | None = None,
) -> Settings:
    """The one server of `onceward wrap`. The command line wins. Raises ConfigError."""
    if len(target) == 1 and variable_in(target[0]):
        target = [_flag(target[0], values.URL, _from_variable(target[0]))]
    flags = _target(target)
    if name is not None:
        _flag("--name", values.NAME, name)
    elif not target:
        raise ConfigError("give a command after `--`, a URL, or the --name of a configured server")
    if headers:
        flags["headers"] = dict(map(_header, headers))
    if deadline is not None:
        flags["deadline"] = _flag("--deadline", values.TIME_LIMIT, deadline)
    if preset is not None:
        flags["preset"] = _flag("--preset", values.PRESET, preset)
    if transport is not None:
        flags["transport"] = _flag("--transport", values.TRANSPORT, transport)
    if start_within is not None:
        flags["start_within"] = _flag("--start-within", values.TIME_LIMIT, start_within)

    file = _File(find_config(path, search_cwd=False))
    with file.explained():
        entry = file.entry(name) if name in file.entries else None
        if entry is None and not target:
            raise file.no_such_server(name or "")
        # What the target replaces is not read, so the variables in it need not be set.
        replaced = (*STDIO_ONLY, "url") if is_url(target) else (*HTTP_ONLY, "command", "args")
        unread = (*replaced, "builtin", "root", *REST_ONLY) if target else ()
        entry = {key: value for key, value in (entry or {}).items() if key not in unread}
        if headers and {**entry, **flags}.keys().isdisjoint(("url", "openapi")):
            raise ConfigError("--header: only a server with a URL takes headers")
        if flags.get("transport") and "url" not in {**entry, **flags}:
            raise ConfigError("--transport: only a server with a URL has a choice of transport")
        server = file.server(name or derive_name(target), entry, flags)

    gateway = pick(file.top, schema.GATEWAY)
    if answer_within is not None:
        gateway["answer_within"] = _flag("--answer-within", values.ANSWER_WITHIN, answer_within)
    return Settings(servers=(structs.replace(server, prefix=""),), **gateway)


class _File:
    """The top level is read at once, and a server only when it is wanted."""

    def __init__(self, path: Path | None) -> None:
        self.document = clients.read_document(path)
        self._folder = path.parent if path else Path()
        self._reader = Reader()
        data = dict(self.document.data)
        self.is_clients = isinstance(self.document, Source)
        self.entries: dict[str, Any]
        with self.explained():
            if isinstance(self.document, Source):
                self.entries = clients.entries_in(self.document)
                data = pick(data, [*schema.GATEWAY, *schema.SHARED])
            else:
                self.entries = table(data.pop("servers", {}), ("servers",))
            if self.document.is_json and not self.entries and data.keys() - schema.FILE.settings:
                raise self.document.error("it has no `mcpServers` table at its top level")
            self.top = self._reader.read(schema.FILE, data, ())
        self._substituted_at_top = self._reader.substituted

    def place(self, name: str) -> Place:
        is_theirs = self.is_clients and name in self.entries
        return self.entries[name].place if is_theirs else ("servers", name)

    def entry(self, name: str) -> dict[str, Any] | None:
        if self.is_clients:
            return clients.as_server_table(self.entries[name])
        return table(self.entries[name], self.place(name))

    def server(self, name: str, entry: dict[str, Any], flags: dict[str, Any]) -> ServerSettings:
        place = self.place(name)
        parse(values.NAME, name, place)
        self._reader.substituted = set(self._substituted_at_top)
        fields = self._reader.read(schema.SERVER, entry, place)
        given = {header.lower() for header in flags.get("headers", {})}
        headers = {k: v for k, v in fields.get("headers", {}).items() if k.lower() not in given}
        fields = {**fields, **flags, "headers": {**headers, **flags.get("headers", {})}}
        fields = ready_made.with_command(fields, place, self._folder)
        check_transport(fields, place)
        return build_server(
            name, fields, top=self.top, folder=self._folder, substituted=self._reader.substituted
        )

    def plans(self) -> ServedPlans | None:
        tables = self.top.get("plans", {})
        if not (tables or self.top.get("plan_tool")):
            return None
        if PLAN_SERVER in self.entries:
            raise Invalid(self.place(PLAN_SERVER), "Onceward needs this name for plans")
        fields = {"prefix": "", "tools": tables}
        server = build_server(PLAN_SERVER, fields, top=self.top, folder=Path(), substituted=())
        folder = self._folder.absolute()
        files = {name: str(folder / expand_home(plan["file"])) for name, plan in tables.items()}
        return ServedPlans(files, server)

    def functions(self) -> ServerSettings:
        """It has no bounds of its own, since one function may call another."""
        if FUNCTION_SERVER in self.entries:
            raise Invalid(self.place(FUNCTION_SERVER), "Onceward needs this name for functions")
        fields = {"prefix": "", "revision": OLD}
        server = build_server(FUNCTION_SERVER, fields, top=self.top, folder=Path(), substituted=())
        return structs.replace(server, limits=Limits())

    def no_such_server(self, name: str) -> ConfigError:
        if self.document.path is None:
            return ConfigError(f"no configuration file names a server `{name}`: give --config")
        if name in self.entries:
            return self.document.error(f"the server `{name}` is disabled, or is Onceward itself")
        hint = f"; the nearest is `{nearest(name, self.entries)}`" if self.entries else ""
        return self.document.error(f"there is no server `{name}`{hint}")

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except Invalid as fault:
            # An expression is quoted in its error, with its variables filled in.
            for secret in find_secrets(values=self._reader.substituted):
                fault.cause = fault.cause.replace(secret, "***")
            raise self.document.explain(fault) from None
        except RecursionError:
            raise self.document.error("it is nested too deeply") from None


def _target(target: Sequence[str]) -> dict[str, Any]:
    if not target:
        return {}
    if not is_url(target):
        if not target[0].strip():
            raise ConfigError("the command to wrap is empty")
        return {"command": target[0], "args": tuple(target[1:])}
    if len(target) > 1:
        raise ConfigError("a URL to wrap takes no arguments; options go before it")
    return {"url": _flag("the URL to wrap", values.URL, target[0])}


def _from_variable(word: str) -> str:
    if (name := variable_in(word)) and name not in os.environ:
        raise ConfigError(f"{word}: the environment variable {name} is not set")
    return os.environ[name] if name else word


def _header(text: str) -> tuple[str, str]:
    name, colon, value = _from_variable(text).partition(":")
    if not colon:
        raise ConfigError('--header: expected "Name: value"')
    return (
        _flag("--header", values.HEADER_NAME, name.strip()),
        _flag("--header", values.HEADER_VALUE, value),
    )


def _flag(flag: str, kind: Value, text: str) -> Any:
    try:
        return parse(kind, text, ())
    except Invalid as fault:
        raise ConfigError(f"{flag}: {fault.cause}") from None


def with_guard(settings: Settings, flag: str) -> Settings:
    """`--guard` replaces the top level's and each server's. A tool's own still applies."""
    changes = {"guard": _flag("--guard", values.GUARD, flag)}

    def guarded(server: ServerSettings) -> ServerSettings:
        return structs.replace(server, defaults=overlay(server.defaults, changes))

    plans = settings.plans and ServedPlans(settings.plans.files, guarded(settings.plans.server))
    return structs.replace(settings, servers=tuple(map(guarded, settings.servers)), plans=plans)


def with_operation_tool(settings: Settings, flag: str) -> Settings:
    name = _flag("--operation-tool", values.OPERATION_TOOL, flag)
    return structs.replace(settings, operation_tool=name)


def for_stdio_client(settings: Settings, client_timeout: str | None) -> Settings:
    """Adds what is known of the client that started this process."""
    timeout = None
    if client_timeout is not None:
        timeout = _flag("--client-timeout", values.TIME_LIMIT, client_timeout)
    environment = pick(os.environ, model_clients.VARIABLES)
    return structs.replace(settings, patience=Patience(timeout, environment))


def load_servers(file: Path | None) -> Settings:
    """Like `load`, for a command that is of no use without a server."""
    settings = load(file)
    if not settings.servers:
        raise ConfigError(
            "No server is configured. Add [servers.NAME] to onceward.toml, or give --config"
        )
    return settings


Fields = Mapping[str, Any]

STDIO_ONLY = ("command", "args", "env", "cwd")
HTTP_ONLY = ("url", "headers", "protocol", "transport")
REST_ONLY = ("openapi", "key_header")
_STARTS = ("command", "url", "builtin", "openapi")


def check_transport(fields: Fields, place: Place) -> None:
    if fields.keys().isdisjoint(_STARTS):
        raise Invalid(place, "a server needs `command` or `url`, or else `openapi`")
    if "key_header" in fields and "openapi" not in fields:
        raise Invalid((*place, "key_header"), "only a server with `openapi` has a `key_header`")
    if fields.get("key_header") and fields.get("send_meta") is False:
        raise Invalid((*place, "send_meta"), "`key_header` needs the operation's id to be sent")
    foreign: tuple[str, ...]
    kind, foreign = ("url", STDIO_ONLY) if "url" in fields else ("command", HTTP_ONLY)
    if "openapi" in fields:
        kind, foreign = "openapi", (*STDIO_ONLY, "protocol", "transport", "revision")
    for key in foreign:
        if fields.get(key) and (key, fields[key]) != ("protocol", "mcp"):
            raise Invalid((*place, key), f"a server with `{kind}` cannot have `{key}`")
    if fields.get("protocol") == "packet" and fields.get("transport"):
        raise Invalid((*place, "transport"), "a packet service has no choice of transport")
    if fields.get("protocol") == "packet" and fields.get("send_meta") is False:
        raise Invalid((*place, "send_meta"), "a packet service is sent packets, and no `_meta`")
    if fields.get("transport") == "sse" and (fields.get("revision") or "") >= NEW:
        raise Invalid((*place, "revision"), f'revision {NEW} has no transport "sse"')


def build_server(
    name: str, fields: Fields, *, top: Fields, folder: Path, substituted: Iterable[str]
) -> ServerSettings:
    """Builds one server's settings from its table and the top level's rules."""
    own = pick(fields, schema.CONNECTION)
    own.setdefault("prefix", re.sub(r"[^A-Za-z0-9_.-]", "_", name) + "__")
    if "command" in own:
        own["command"] = expand_home(own["command"])
    if "cwd" in own:
        own["cwd"] = str(folder.absolute() / expand_home(own["cwd"]))
    document = own.get("openapi", "")
    if document and "://" not in document:
        own["openapi"] = str(folder.absolute() / expand_home(document))
    server = ServerSettings(name=name, **own)

    shared = pick(top, schema.SHARED)
    for key in shared.keys() & {"allow", "deny"}:
        shared[key] = tuple(_by_own_name(shared[key], server))
    defaults = overlay(overlay(Policy(), _changes(shared)), _changes(fields))
    defaults = structs.replace(defaults, knows_operations=server.key_header is not None)
    if document and defaults.locks is None:  # An API's "path" is no file of this machine.
        defaults = structs.replace(defaults, locks=())
    values = [*server.env.values(), *server.headers.values(), *substituted]
    return structs.replace(
        server,
        limits=structs.replace(server.limits, **pick(fields, schema.LIMITS)),
        secrets=find_secrets(args=(*server.args, document), url=server.url, values=values),
        defaults=defaults,
        tools=(*_tool_rules(ready_made.tool_tables(fields)), *tool_rules(fields.get("tools", {}))),
    )


def tool_rules(tables: Mapping[str, Fields]) -> Iterator[tuple[str, Fields]]:
    """Tool tables that have been read, as `ServerSettings.tools` has them."""
    return _tool_rules(sorted(tables.items(), key=lambda item: _is_exact(item[0])))


def _tool_rules(tables: Iterable[tuple[str, Fields]]) -> Iterator[tuple[str, Fields]]:
    for glob, fields in tables:
        yield glob, {**_changes(fields, glob), "limits": Limits(**pick(fields, schema.LIMITS))}


def pick(fields: Fields, names: Iterable[str]) -> dict[str, Any]:
    return {name: fields[name] for name in names if name in fields}


def _changes(fields: Fields, glob: str = "*") -> dict[str, Any]:
    changes = pick(fields, [*schema.POLICY, "deny"])
    if "budget" in changes:
        changes["budget"] = tuple(structs.replace(it, tools=glob) for it in changes["budget"])
    allow = [fields["allow"]] if "allow" in fields else []
    if fields.get("read_only"):
        allow.append((Rule(effect=Effect.READ),))
    return {**changes, "allow": tuple(allow)}


def _is_exact(glob: str) -> bool:
    return not any(character in glob for character in "*?[")


def _by_own_name(rules: Iterable[Rule], server: ServerSettings) -> Iterator[Rule]:
    """Rules match a server's own tool names, but at the top level people write `bank__pay`."""
    for rule in rules:
        yield rule
        head, separator, tail = rule.tool.partition("__")
        if server.prefix and rule.tool.startswith(server.prefix):
            yield structs.replace(rule, tool=rule.tool.removeprefix(server.prefix))
        elif separator and fnmatchcase(server.name, head):
            yield structs.replace(rule, tool=tail)
