"""The configuration's JSON Schema, made from the same data that checks a file."""

from typing import Any

from onceward.config import schema
from onceward.config.kinds import Either, Kind, ListOf, MapOf, Table, Value

Schema = dict[str, Any]

_VARIABLE = {"type": "string", "pattern": r"\$\{"}
# Each named table stands once, under `$defs`.
_TABLES = {name.lower(): kind for name, kind in vars(schema).items() if isinstance(kind, Table)}


def json_schema() -> Schema:
    """It checks names and types. What the text of a value means is left to the loader."""
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "onceward.toml",
        **_table(schema.FILE),
        "$defs": {name: _table(kind) for name, kind in _TABLES.items() if kind is not schema.FILE},
    }


def _of(kind: Kind) -> Schema:
    match kind:
        case Value():
            takes_text = "string" in kind.json_schema.get("type", ())
            own = dict(kind.json_schema)
            return own if takes_text else {"anyOf": [own, _VARIABLE]}
        case Either():
            return {"anyOf": [_of(kind.plain), _of(kind.nested)]}
        case ListOf():
            items = {"type": "array", "items": _of(kind.item)}
            return {"anyOf": [items, _of(kind.item)]} if kind.or_one else items
        case MapOf():
            return {"type": "object", "additionalProperties": _of(kind.value)}
        case Table():
            name = next((name for name, table in _TABLES.items() if table is kind), None)
            return {"$ref": f"#/$defs/{name}"} if name else _table(kind)


def _table(table: Table) -> Schema:
    settings = table.settings.items()
    required = [name for name, setting in settings if setting.required]
    return {
        "type": "object",
        "properties": {name: {"description": s.about, **_of(s.kind)} for name, s in settings},
        **({"required": required} if required else {}),
        "additionalProperties": False,
    }
