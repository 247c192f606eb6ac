"""Turns a document's schemas into JSON Schemas that stand by themselves, as a tool's must."""

import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

from onceward.core.text import one_line
from onceward.protocol.rawjson import Fields

MAX_HOPS = 32  # From one `$ref` to the next.
MAX_PARTS = 2_000_000  # Of all schemas together, since parts that are shared are copied.

_DEFINITIONS = "#/$defs/"
_ONE = ("items", "additionalProperties", "not", "contains", "propertyNames", "if", "then", "else")
_MANY = ("allOf", "anyOf", "oneOf", "prefixItems")
_BY_NAME = ("properties", "patternProperties", "dependentSchemas")
_KEPT = {
    *("type", "enum", "const", "default", "title", "description", "format", "pattern", "required"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "uniqueItems"),
    *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
    *("dependentRequired", "deprecated"),
}


class Inexpressible(Exception):
    """An operation cannot be a tool. The text says why."""


def resolve(document: Fields, value: Any) -> Fields:
    """Follows `$ref`s inside the document. One that leads anywhere else is never fetched."""
    for _ in range(MAX_HOPS):
        if not isinstance(value, dict):
            raise Inexpressible("its description is malformed")
        if not isinstance(reference := value.get("$ref"), str):
            return value
        beside = {key: item for key, item in value.items() if key == "description"}
        value = _target(document, reference)
        value = value | beside if isinstance(value, dict) else value
    raise Inexpressible("its `$ref`s form a loop")


def _target(document: Fields, reference: str) -> Any:
    if not reference.startswith("#/"):
        raise Inexpressible(f"it refers to {one_line(reference, 100)}, outside the document")
    found: Any = document
    try:
        for step in unquote(reference).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            found = found[int(key) if isinstance(found, list) else key]
    except (LookupError, TypeError, ValueError):
        raise Inexpressible(f"it refers to {one_line(reference, 100)}, which is missing") from None
    return found


class Schemas:
    """A schema that is referred to is converted once, and goes into the `$defs` of each user."""

    def __init__(self, document: Fields) -> None:
        self._document, self._parts = document, 0
        self._names: dict[str, str] = {}  # In `$defs`, by reference.
        self._references: dict[str, str] = {}
        self._converted: dict[str, Any] = {}

    def at_top(self, schema: Any) -> Fields:
        """A model sees a parameter's own fields without following a reference."""
        is_object = isinstance(schema, dict)
        return dict(self._convert(resolve(self._document, schema))) if is_object else {}

    def for_tool(self, properties: Fields, required: Sequence[str]) -> Fields:
        definitions: Fields = {}
        pending = list(properties.values())
        while pending:
            self._count()
            part = pending.pop()
            pending += _subschemas(part)
            name = part.get("$ref", "").removeprefix(_DEFINITIONS) if isinstance(part, dict) else ""
            if name and name not in definitions:
                pending.append(definitions.setdefault(name, self._definition(name)))
        schema = {"type": "object", "properties": properties, "required": list(required)}
        return schema | ({"$defs": definitions} if definitions else {})

    def _definition(self, name: str) -> Any:
        if name not in self._converted:
            self._converted[name] = self._convert(_target(self._document, self._references[name]))
        return self._converted[name]

    def _name_for(self, reference: str) -> str:
        if reference not in self._names:
            name = re.sub(r"[^A-Za-z0-9_.-]", "_", reference.rpartition("/")[2]) or "_"
            name += f"_{len(self._names)}" if name in self._references else ""
            self._names[reference], self._references[name] = name, reference
        return self._names[reference]

    def _count(self) -> None:
        self._parts += 1
        if self._parts > MAX_PARTS:
            raise Inexpressible("the document's schemas are too large")

    def _convert(self, schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema if isinstance(schema, bool) else {}
        self._count()
        converted = {key: value for key, value in schema.items() if key in _KEPT}
        if isinstance(reference := schema.get("$ref"), str):
            converted["$ref"] = _DEFINITIONS + self._name_for(reference)
        converted |= {key: self._convert(schema[key]) for key in _ONE if key in schema}
        converted |= {key: [*map(self._convert, schema[key])] for key in _MANY if key in schema}
        for key in (each for each in _BY_NAME if each in schema):
            converted[key] = {name: self._convert(it) for name, it in schema[key].items()}
        # What the server fills in is not the caller's to give.
        for name, part in schema.get("properties", {}).items():
            if isinstance(part, dict) and part.get("readOnly") is True:
                del converted["properties"][name]
                converted["required"] = [it for it in schema.get("required", ()) if it != name]
                schema = {**schema, "required": converted["required"]}
        return _as_json_schema(converted, schema)


def _as_json_schema(converted: Fields, written: Fields) -> Fields:
    """Before 3.1, OpenAPI had its own words for null and for a bound that is left out."""
    if not isinstance(converted.get("required", []), list):
        del converted["required"]
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(converted.get(exclusive), bool) and converted.pop(exclusive):
            converted |= {exclusive: converted.pop(bound)} if bound in converted else {}
    if written.get("nullable") is True or written.get("x-nullable") is True:
        if not isinstance(converted.get("type"), str):
            return {"anyOf": [converted, {"type": "null"}]}
        converted["type"] = [converted["type"], "null"]
        if "enum" in converted and None not in converted["enum"]:
            converted["enum"] = [*converted["enum"], None]
    return converted


def _subschemas(schema: Any) -> list[Any]:
    if not isinstance(schema, dict):
        return []
    return [
        *(schema[key] for key in _ONE if key in schema),
        *(part for key in _MANY for part in schema.get(key, ())),
        *(part for key in _BY_NAME for part in schema.get(key, {}).values()),
    ]
