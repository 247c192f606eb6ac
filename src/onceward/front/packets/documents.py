"""What is published of the tools: an index, and an OpenAPI document."""

from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

import onceward
from onceward.core import contract, envelope, trace_context
from onceward.front.packets.tools import Endpoint
from onceward.protocol.rawjson import Fields, plain, string

_HERE = "#/components/schemas"


def _text(pattern: str) -> Fields:
    return {"type": "string", "pattern": f"^{pattern}$"}


_ENVELOPE = {
    "type": "object",
    "required": ["context_id", "timestamp", "source"],
    "properties": {
        "context_id": {"type": "string", "format": "uuid"},
        "timestamp": {"type": "string", "format": "date-time"},
        "source": {"type": "string", "minLength": 1, "maxLength": envelope.MAX_SOURCE},
        "metadata": {"type": ["object", "null"], "propertyNames": {"not": {"pattern": "^mcp_"}}},
        "trace_context": {
            "type": ["object", "null"],
            "properties": {name: _text(form) for name, form in trace_context.PATTERNS.items()},
        },
    },
}
_ERROR = {
    "type": "object",
    "required": ["code", "message", "details"],
    "properties": {
        "code": {"type": "string"},
        "message": {"type": "string"},
        "details": {"type": "object"},
    },
}
_PREFER = {
    "name": "Prefer",
    "in": "header",
    "description": "wait=SECONDS or respond-async: when long work gets 202.",
    "schema": {"type": "string"},
}
_CONTEXT_ID = {
    "name": "context_id",
    "in": "path",
    "required": True,
    "schema": {"type": "string", "format": "uuid"},
}


def index(endpoints: Sequence[Endpoint]) -> Fields:
    return {
        "endpoints": [
            {
                "name": f"{each.backend.name}/{each.tool.name}",
                "description": _description(each),
                "effect": each.backend.effect(each.tool.name, each.tool),
            }
            for each in endpoints
        ]
    }


def openapi(endpoints: Sequence[Endpoint], *, needs_token: bool) -> Fields:
    schemas: Fields = {"Envelope": _ENVELOPE, "Error": _ERROR}
    paths: Fields = {}
    for endpoint in endpoints:
        given, returned = (_add_schema(schemas, endpoint, side) for side in ("input", "output"))
        paths |= _paths(endpoint, _packet("payload", given), _packet("payload", returned))
    info = {
        "title": "Onceward context packets",
        "version": f"{envelope.VERSION} (Onceward {onceward.__version__})",
        "description": "Onceward's own HTTP API. It is no part of the MCP specification.",
    }
    components = {"schemas": schemas}
    document: Fields = {"openapi": "3.1.0", "info": info, "paths": paths, "components": components}
    if needs_token:
        components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"token": []}]
    return document


def _paths(endpoint: Endpoint, asked: Fields, answered: Fields) -> Fields:
    path = quote(f"/v1/{endpoint.backend.name}/{endpoint.tool.name}")
    refused = _json(_packet("error", f"{_HERE}/Error"))
    responses = {
        "200": {"description": "The tool's answer.", **_json(answered)},
        "202": {"description": "It has not finished. Poll the Location.", **refused},
        "default": {"description": "The code says what happened.", **refused},
    }
    lines = {"application/x-ndjson": {"schema": {"type": "string", "format": "binary"}}}
    call = {
        "description": _description(endpoint),
        "parameters": [_PREFER],
        "requestBody": {"required": True, **_json(asked)},
        "responses": responses,
    }
    poll = {
        "description": "The outcome of an earlier packet.",
        "parameters": [_CONTEXT_ID, _PREFER],
        "responses": responses,
    }
    bulk = {
        "description": "Packets, one a line. The answers come in the same order.",
        "requestBody": {"required": True, "content": lines | _json(asked)["content"]},
        "responses": {
            "200": {"description": "An answer for each line.", "content": lines},
            "default": responses["default"],
        },
    }
    return {
        path: {"post": call},
        f"{path}/{{context_id}}": {"get": poll},
        f"{path}/bulk": {"post": bulk},
    }


def _description(endpoint: Endpoint) -> str:
    return string(endpoint.tool.fields.get("description")) or ""


def _json(schema: Fields) -> Fields:
    return {"content": {"application/json": {"schema": schema}}}


def _packet(field: str, reference: str) -> Fields:
    own = {"type": "object", "required": [field], "properties": {field: {"$ref": reference}}}
    return {"allOf": [{"$ref": f"{_HERE}/Envelope"}, own]}


def _add_schema(schemas: Fields, endpoint: Endpoint, side: str) -> str:
    """Gives a reference to the component. OpenAPI allows few characters in its name."""
    name = contract.schema_name(endpoint.backend.name, endpoint.tool.name, side)
    name = "".join(c if c.isascii() and c.isalnum() else "_" for c in name.removesuffix(".json"))
    while name in schemas:
        name += "_"
    schema = plain(endpoint.schema(side))
    if isinstance(schema, dict):
        schema = {word: value for word, value in schema.items() if word not in ("$id", "id")}
    schemas[name] = _moved(schema, f"{_HERE}/{name}")
    return f"{_HERE}/{name}"


def _moved(schema: Any, home: str) -> Any:
    """Rewrites a schema's references to its own parts, for its place in the document."""
    if isinstance(schema, list):
        return [_moved(part, home) for part in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {word: _moved(part, home) for word, part in schema.items()}
    if isinstance(reference := schema.get("$ref"), str) and f"{reference}/".startswith("#/"):
        moved["$ref"] = home + reference[1:]
    return moved
