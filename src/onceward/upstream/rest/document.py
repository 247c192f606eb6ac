"""Reads the operations of an OpenAPI 3.0, 3.1 or Swagger 2 document. Nothing is fetched here."""

import re
from collections.abc import Collection, Iterator
from typing import Any
from urllib.parse import urljoin

import msgspec
from msgspec import Struct

from onceward.core.text import one_line
from onceward.protocol.rawjson import Fields
from onceward.upstream.rest.schemas import Inexpressible, Schemas, resolve

JSON, FORM = "application/json", "application/x-www-form-urlencoded"
BODY = "body"

_METHODS = ("get", "head", "put", "delete", "post", "patch")
_HINTS = {
    **dict.fromkeys(["GET", "HEAD"], "readOnlyHint"),
    **dict.fromkeys(["PUT", "DELETE"], "idempotentHint"),
}
# OpenAPI has a document's word on the first three ignored. The others frame or route a request.
_OWN_HEADERS = (
    *("accept", "content-type", "authorization", "proxy-authorization", "cookie", "host"),
    *("content-length", "transfer-encoding", "connection", "upgrade", "expect", "accept-encoding"),
)
_STYLES = {
    "path": ("simple", "label", "matrix"),
    "query": ("form", "spaceDelimited", "pipeDelimited", "tabDelimited", "deepObject"),
    "header": ("simple",),
    "cookie": ("form",),
}
_SWAGGER_STYLES = {"ssv": "spaceDelimited", "pipes": "pipeDelimited", "tsv": "tabDelimited"}


class BadDocument(Exception):
    """The text says why, and goes after the document's name."""


class Parameter(Struct, frozen=True):
    name: str
    place: str  # "path", "query", "header" or "cookie".
    style: str  # Also "json", for one that is written as JSON.
    explodes: bool
    members: frozenset[str]  # Those that its schema names, if it is an object.


class Endpoint(Struct, frozen=True):
    """One operation: how to make its request, and its definition as a tool."""

    method: str
    path: str
    parameters: dict[str, Parameter]  # By the name of the tool's argument.
    required: tuple[str, ...]
    media_type: str | None  # Of its body.
    definition: Fields


class Api(Struct, frozen=True):
    url: str | None
    endpoints: dict[str, Endpoint]
    skipped: dict[str, str]  # The reason for each.


def read(data: bytes, location: str | None, own_headers: Collection[str]) -> Api:
    """`location` is the document's URL, if it has one. No tool takes one of `own_headers`."""
    document = _parse(data)
    version = str(document.get("openapi") or document.get("swagger"))
    if not re.match(r"2\.0|3\.[01]\b", version) or not isinstance(document.get("paths"), dict):
        raise BadDocument("is not an OpenAPI 3.0, 3.1 or Swagger 2 document with `paths`")
    reader = _Reader(document, {*_OWN_HEADERS, *map(str.lower, own_headers)})
    endpoints, skipped = {}, {}
    for path, item in document["paths"].items():
        if path.startswith("x-"):
            continue
        try:
            item = resolve(document, item)
        except Inexpressible as fault:
            skipped[one_line(path)] = str(fault)
            continue
        for method in (each for each in _METHODS if isinstance(item.get(each), dict)):
            name = str(item[method].get("operationId") or _name_for(method, path))
            try:
                if name in endpoints:
                    raise Inexpressible(f"another operation is also called {one_line(name)}")
                endpoints[name] = reader.endpoint(name, method, path, item)
            except Inexpressible as fault:
                skipped[one_line(f"{method.upper()} {path}")] = str(fault)
            except (AttributeError, KeyError, TypeError, RecursionError):
                skipped[one_line(f"{method.upper()} {path}")] = "its description is malformed"
    return Api(_url_in(document, location), endpoints, skipped)


def _parse(data: bytes) -> Fields:
    try:
        text = data.decode("utf-8-sig")
        if text.lstrip().startswith("{"):
            document = msgspec.json.decode(text)
        else:
            from onceward.config import plain_yaml

            try:
                document, _ = plain_yaml.load(text, "document")
            except plain_yaml.Unreadable as fault:
                raise BadDocument(f"cannot be read at line {fault.line}: {fault.cause}") from None
    except UnicodeDecodeError:
        raise BadDocument("is not UTF-8") from None
    except (msgspec.DecodeError, RecursionError) as fault:
        raise BadDocument(f"is not valid JSON: {fault}") from None
    return document if isinstance(document, dict) else {}


def _name_for(method: str, path: str) -> str:
    return "_".join([method, *re.findall(r"[A-Za-z0-9]+", path)])


def _url_in(document: Fields, location: str | None) -> str | None:
    try:
        if "swagger" in document:
            schemes, host = document.get("schemes") or [], document.get("host")
            scheme = "http:" if schemes == ["http"] else "" if location else "https:"
            url = (f"{scheme}//{host}" if host else "") + document.get("basePath", "/")
        else:
            server = (document.get("servers") or [{"url": "/"}])[0]
            values = {name: it["default"] for name, it in server.get("variables", {}).items()}
            url = re.sub(r"\{([^}]*)\}", lambda found: str(values[found[1]]), server["url"])
        url = urljoin(location or "", url)
    except (AttributeError, KeyError, TypeError, ValueError):
        return None
    return url if re.match(r"https?://[^/]", url) else None


class _Reader:
    def __init__(self, document: Fields, own_headers: Collection[str]) -> None:
        self._document, self._own_headers = document, own_headers
        self._is_swagger = "swagger" in document
        self._schemas = Schemas(document)

    def endpoint(self, name: str, method: str, path: str, item: Fields) -> Endpoint:
        """Raises Inexpressible."""
        operation = item[method]
        if not path.startswith("/") or re.search(r"[?#\s]", path):
            raise Inexpressible("its path is not a plain path")
        if (operation.get("servers") or item.get("servers")) not in (
            None,
            self._document.get("servers"),
        ):
            raise Inexpressible("it has a server of its own")
        declared = list(self._declared(item, operation))
        media_type, body, needs_body = self._body(operation, declared)
        if media_type and method in ("get", "head"):
            raise Inexpressible(f"it is a {method.upper()} with a body")
        parameters: dict[str, Parameter] = {}
        properties, required = {}, []
        for each in (it for it in declared if it["in"] not in ("body", "formData")):
            argument = each["name"]
            if argument in parameters or (argument == BODY and media_type):
                argument = f"{each['in']}_{argument}"
            parameters[argument], properties[argument] = self._parameter(each)
            required += [argument] if each.get("required") or each["in"] == "path" else []
        in_path = {each.name for each in parameters.values() if each.place == "path"}
        if missing := sorted(set(re.findall(r"\{([^}]*)\}", path)) - in_path):
            raise Inexpressible(f"no parameter describes {{{one_line(missing[0])}}} in its path")
        if media_type:
            properties[BODY] = body
            required += [BODY] if needs_body else []
        about = dict.fromkeys(operation.get(key) for key in ("summary", "description"))
        definition = {
            "name": name,
            "description": "\n\n".join(filter(None, about)) or f"{method.upper()} {path}",
            "inputSchema": self._schemas.for_tool(properties, required),
        }
        if hint := _HINTS.get(method.upper()):
            definition["annotations"] = {hint: True}
        return Endpoint(method.upper(), path, parameters, tuple(required), media_type, definition)

    def _declared(self, item: Fields, operation: Fields) -> Iterator[Fields]:
        """An operation's own parameter replaces its path's of the same name and place."""
        written = [*item.get("parameters", ()), *operation.get("parameters", ())]
        resolved = (resolve(self._document, each) for each in written)
        for each in {(it["name"], it["in"]): it for it in resolved}.values():
            if not (each["in"] == "header" and each["name"].lower() in self._own_headers):
                yield each

    def _parameter(self, declared: Fields) -> tuple[Parameter, Fields]:
        name, place = declared["name"], declared["in"]
        if place not in _STYLES:
            raise Inexpressible(f"its parameter {one_line(name)} is in an unknown place")
        if place in ("header", "cookie") and not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.A):
            raise Inexpressible(f"{one_line(name)} cannot be the name of a {place}")
        style, schema = declared.get("style", _STYLES[place][0]), declared.get("schema", {})
        explodes = declared.get("explode", style == "form")
        if self._is_swagger:
            kind, schema = declared.get("collectionFormat"), _swagger_schema(declared)
            style, explodes = _SWAGGER_STYLES.get(kind or "", style), kind == "multi"
        if style not in _STYLES[place]:
            raise Inexpressible(f"its parameter {one_line(name)} has a style that does not fit")
        if content := declared.get("content"):
            style, schema = "json", next(iter(content.values())).get("schema", {})
        about = {"description": declared["description"]} if "description" in declared else {}
        schema = self._schemas.at_top(schema)
        members = frozenset(schema.get("properties", ()))
        return Parameter(name, place, style, explodes, members), schema | about

    def _body(self, operation: Fields, declared: list[Fields]) -> tuple[str | None, Fields, bool]:
        """Its media type, its schema, and whether it is required."""
        if self._is_swagger:
            content, is_required = self._swagger_content(operation, declared)
        else:
            body = resolve(self._document, operation.get("requestBody") or {})
            content, is_required = body.get("content") or {}, body.get("required", False)
        for wanted in (r"application/json\b", r"application/[^;]*\+json\b", FORM, r"\*/\*"):
            for media_type, described in content.items():
                if re.match(wanted, media_type.lower()):
                    schema = self._schemas.at_top((described or {}).get("schema", {}))
                    return JSON if "*" in media_type else media_type, schema, is_required
        if content:
            raise Inexpressible(f"its body is {one_line(', '.join(content))}, not JSON or a form")
        return None, {}, False

    def _swagger_content(self, operation: Fields, declared: list[Fields]) -> tuple[Fields, bool]:
        kinds = operation.get("consumes") or self._document.get("consumes") or []
        for body in (each for each in declared if each["in"] == "body"):
            return dict.fromkeys(kinds or [JSON], body), body.get("required", False)
        if not (fields := [each for each in declared if each["in"] == "formData"]):
            return {}, False
        if any(each.get("type") == "file" for each in fields):
            raise Inexpressible("it takes a file")
        required = [each["name"] for each in fields if each.get("required")]
        properties = {each["name"]: _swagger_schema(each) for each in fields}
        form = {"schema": {"type": "object", "properties": properties, "required": required}}
        is_multipart = "multipart/form-data" in kinds and FORM not in kinds
        return {"multipart/form-data" if is_multipart else FORM: form}, bool(required)


def _swagger_schema(parameter: Fields) -> Any:
    not_schema = ("name", "in", "required", "collectionFormat", "allowEmptyValue")
    return {key: value for key, value in parameter.items() if key not in not_schema}
