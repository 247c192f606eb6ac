"""The `Mcp-*` headers that mirror a new-era request's body, and the HTTP status of an error."""

import base64
import re
from collections.abc import Iterator, Mapping
from decimal import Decimal, InvalidOperation
from typing import Any

from onceward.protocol import jsonrpc, mcp
from onceward.protocol.jsonrpc import Answer, RpcError
from onceward.protocol.rawjson import Fields, plain, string

PARAM = "mcp-param-"
# For each mirrored argument, its header in lower case and the path to it.
Mirrors = Mapping[str, tuple[str, ...]]

_NAMED_BY = {"tools/call": "name", "prompts/get": "name", "resources/read": "uri"}
_NAMED_BY |= dict.fromkeys(("tasks/get", "tasks/update", "tasks/cancel"), "taskId")
_TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_WRAPPED = re.compile(r"=\?base64\?(.*)\?=", re.DOTALL)
_STATUS = {
    jsonrpc.METHOD_NOT_FOUND: 404,
    **dict.fromkeys((jsonrpc.PARSE_ERROR, jsonrpc.INVALID_REQUEST, jsonrpc.INVALID_PARAMS), 400),
    **dict.fromkeys(mcp.NEW_ERA_ERRORS, 400),
}


def status_of(answer: Answer) -> int:
    code = answer.error_code
    return _STATUS.get(code, 200) if type(code) is int else 200


def mirrors_of(schema: Any) -> Mirrors:
    """The arguments that a tool's input schema mirrors. Raises ValueError if it breaks a rule."""
    found: dict[str, tuple[str, ...]] = {}
    for path, marked in _marked(schema, ()):
        name, kind = marked["x-mcp-header"], marked.get("type")
        kinds = [k for k in kind if k != "null"] if isinstance(kind, list) else [kind]
        if not isinstance(name, str) or not _TOKEN.fullmatch(name) or PARAM + name.lower() in found:
            raise ValueError(f"x-mcp-header {name!r} is repeated, or no HTTP token")
        if not path or any(k not in ("string", "integer", "boolean") for k in kinds):
            raise ValueError(f"x-mcp-header {name!r} is not on a string, integer or boolean")
        found[PARAM + name.lower()] = path
    return found


def _marked(schema: Any, path: tuple[str, ...] | None) -> Iterator[tuple[Any, Fields]]:
    """Each marked subschema, with its path, or None if `properties` alone do not reach it."""
    if isinstance(schema, list):
        for part in schema:
            yield from _marked(part, None)
    if not isinstance(schema, dict):
        return
    if "x-mcp-header" in schema:
        yield path, schema
    for keyword, part in schema.items():
        if keyword == "properties" and isinstance(part, dict):
            for name, subschema in part.items():
                yield from _marked(subschema, None if path is None else (*path, name))
        elif keyword not in ("const", "default", "enum", "examples"):
            yield from _marked(part, None)


def build(method: str, params: Fields, mirrors: Mirrors) -> dict[str, str]:
    headers = {"mcp-method": _wrap(method)}
    if (name := _name_in(method, params)) is not None:
        headers["mcp-name"] = _wrap(name)
    for header, value in _mirrored(params, mirrors):
        if value is not None:
            headers[header] = _wrap(_spell(value))
    return headers


def check(headers: Mapping[str, str], method: str, params: Fields, revision: str | None) -> None:
    """Raises -32020 unless the routing headers equal the body."""
    if revision is not None and headers.get("mcp-protocol-version") != revision:
        raise _mismatch("mcp-protocol-version")
    if headers.get("mcp-method") != _wrap(method):
        raise _mismatch("mcp-method")
    name = _name_in(method, params)
    if name is not None and _unwrap(headers.get("mcp-name")) != name:
        raise _mismatch("mcp-name")


def check_mirrors(headers: Mapping[str, str], params: Fields, mirrors: Mirrors) -> None:
    for header, value in _mirrored(params, mirrors) if mirrors else ():
        if value is None and header not in headers:
            continue
        given = _unwrap(headers.get(header))
        if value is None or given is None or not _same(given, value):
            raise _mismatch(header)


def _mismatch(header: str) -> RpcError:
    message = f"The {header} header is missing, malformed or differs from the body"
    return RpcError(mcp.HEADER_MISMATCH, message)


def _name_in(method: str, params: Fields) -> str | None:
    return string(params.get(_NAMED_BY.get(method, "")))


def _mirrored(params: Fields, mirrors: Mirrors) -> Iterator[tuple[str, Any]]:
    arguments = plain(params.get("arguments")) if mirrors else None
    for header, path in mirrors.items():
        value = arguments
        for name in path:
            value = value.get(name) if isinstance(value, dict) else None
        yield header, None if isinstance(value, dict | list) else value


def _spell(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        return str(int(Decimal(str(value))))  # As it was written: int(1e23) is not 10**23.
    return str(value)


def _same(given: str, value: Any) -> bool:
    if type(value) not in (int, float) or not _NUMBER.fullmatch(given):
        return given == _spell(value)
    try:
        return Decimal(given) == Decimal(str(value))
    except InvalidOperation:
        return False


def _wrap(value: str) -> str:
    is_safe = value.isascii() and value.isprintable() and value == value.strip()
    if is_safe and not _WRAPPED.fullmatch(value):
        return value
    return f"=?base64?{base64.b64encode(value.encode(errors='surrogatepass')).decode()}?="


def _unwrap(value: str | None) -> str | None:
    if value is None or not (wrapped := _WRAPPED.fullmatch(value)):
        return value
    try:
        return base64.b64decode(wrapped[1], validate=True).decode(errors="surrogatepass")
    except ValueError:
        return None
