"""The YAML or TOML block that opens a Markdown file."""

import datetime
import json
import math
import re
import tomllib
from contextlib import suppress
from typing import Any

import yaml

from onceward.servers.docs.chunks import storable

LARGEST = 2000  # Characters of JSON. Every result repeats its document's metadata.
_DEEPEST = 16  # Clients give up on JSON that is nested a few hundred deep.
RESERVED = ("source", "heading", "page")
_BLOCK = re.compile(
    r"(---|\+\+\+)[ \t]*\n(.{0,20000}?)^\1[ \t]*(?:\n|\Z)", re.DOTALL | re.MULTILINE
)


class _Loader(yaml.SafeLoader):
    """Leaves as text what YAML 1.1 would change: `no`, `on`, `12:30`, `007`, `1.10` and dates."""


_Loader.yaml_implicit_resolvers = {}
for _kind, _shape in {
    "null": "~|null|Null|NULL|",
    "bool": "true|True|TRUE|false|False|FALSE",
    "int": "-?(0|[1-9][0-9]{0,17})",
    "float": r"-?(0|[1-9][0-9]*)\.(0|[0-9]*[1-9])",
    "merge": "<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_kind}", re.compile(f"({_shape})$"), None)


def separate(text: str) -> tuple[dict[str, Any], str]:
    """The fields and the rest. A block that cannot be read stays part of the text."""
    if block := _BLOCK.match(text):
        with suppress(Exception):  # PyYAML refuses a bad tag with errors of many kinds.
            fields = _yaml(block[2]) if block[1] == "---" else tomllib.loads(block[2])
            if isinstance(fields, dict):
                return bounded(fields), text[block.end() :]
    return {}, text


def bounded(fields: dict[Any, Any]) -> dict[str, Any]:
    """As JSON, without the reserved names and the fields that do not fit."""
    kept: dict[str, Any] = {}
    for name, value in _plain(fields).items():
        if name not in RESERVED and fits({**kept, name: value}):
            kept[name] = value
    return kept


def fits(fields: dict[str, Any]) -> bool:
    return len(json.dumps(fields, ensure_ascii=False)) <= LARGEST


def _yaml(block: str) -> Any:
    # A few lines of aliases can stand for gigabytes.
    if sum(isinstance(event, yaml.AliasEvent) for event in yaml.parse(block, yaml.SafeLoader)) > 8:
        raise ValueError("too many aliases")
    return yaml.load(block, _Loader)


def _plain(value: Any, depth: int = 0) -> Any:
    match value:
        case dict() if depth < _DEEPEST:
            return {storable(str(name)): _plain(item, depth + 1) for name, item in value.items()}
        case list() | tuple() if depth < _DEEPEST:
            return [_plain(item, depth + 1) for item in value]
        case datetime.date():
            return value.isoformat()
        case None | int():
            return value
        case float() if math.isfinite(value):
            return value
    return storable(str(value))
