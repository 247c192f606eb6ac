"""Builds one server's settings from its table and the top level's rules."""

import re
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from msgspec import structs

from onceward.config import ready_made, schema
from onceward.config.errors import Invalid, Place
from onceward.config.locations import expand_home
from onceward.config.secrets import find_secrets
from onceward.config.settings import ServerSettings, overlay
from onceward.core.operation import Effect
from onceward.core.policy import Limits, Policy, Rule

Fields = Mapping[str, Any]

STDIO_ONLY = ("command", "args", "env", "cwd")
HTTP_ONLY = ("url", "headers", "protocol")


def check_transport(fields: Fields, place: Place) -> None:
    if "command" not in fields and "url" not in fields:
        raise Invalid(place, "a server needs `command` or `url`")
    kind, foreign = ("url", STDIO_ONLY) if "url" in fields else ("command", HTTP_ONLY)
    for key in foreign:
        if fields.get(key) and (key, fields[key]) != ("protocol", "mcp"):
            raise Invalid((*place, key), f"a server with `{kind}` cannot have `{key}`")


def build_server(
    name: str, fields: Fields, *, top: Fields, folder: Path, substituted: Iterable[str]
) -> ServerSettings:
    own = pick(fields, schema.CONNECTION)
    own.setdefault("prefix", re.sub(r"[^A-Za-z0-9_.-]", "_", name) + "__")
    if "command" in own:
        own["command"] = expand_home(own["command"])
    if "cwd" in own:
        own["cwd"] = str(folder.absolute() / expand_home(own["cwd"]))
    server = ServerSettings(name=name, **own)

    shared = pick(top, schema.PERMISSION)
    for key in shared.keys() & {"allow", "deny"}:
        shared[key] = tuple(_by_own_name(shared[key], server))
    defaults = overlay(overlay(Policy(), _changes(shared)), _changes(fields))
    tables = ready_made.tool_tables(fields)
    tables += sorted(fields.get("tools", {}).items(), key=lambda item: _is_exact(item[0]))
    values = [*server.env.values(), *server.headers.values(), *substituted]
    return structs.replace(
        server,
        limits=structs.replace(server.limits, **pick(fields, schema.LIMITS)),
        secrets=find_secrets(args=server.args, url=server.url, values=values),
        defaults=defaults,
        tools=tuple(
            (glob, {**_changes(table), "limits": Limits(**pick(table, schema.LIMITS))})
            for glob, table in tables
        ),
    )


def pick(fields: Fields, names: Iterable[str]) -> dict[str, Any]:
    return {name: fields[name] for name in names if name in fields}


def _changes(fields: Fields) -> dict[str, Any]:
    changes = pick(fields, [*schema.POLICY, "deny"])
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
