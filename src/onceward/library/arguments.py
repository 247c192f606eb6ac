"""Checks what a program or a model hands in, before it goes any further."""

import json
from collections.abc import Mapping
from typing import Any

from msgspec import Raw

from onceward.library.errors import UsageError
from onceward.protocol import jsonrpc, rawjson


def from_json(data: bytes) -> Raw:
    if rawjson.nests_deeper_than(data, jsonrpc.MAX_DEPTH - 2):  # The request adds two levels.
        raise UsageError(f"The call is nested deeper than {jsonrpc.MAX_DEPTH} levels")
    try:
        data = data.decode("utf-8-sig").strip().encode()
        is_object = isinstance(rawjson.split(data), dict)
    except ValueError as fault:
        raise UsageError(f"The arguments are not JSON: {fault}") from None
    if not is_object:
        raise UsageError("""The arguments must be a JSON object, such as '{"a": 1}'""")
    return Raw(data)


def from_python(arguments: Mapping[str, Any] | None) -> Raw:
    if not isinstance(arguments, Mapping | None):
        raise UsageError(f"The arguments must be a mapping, not {type(arguments).__name__}")
    try:
        # The standard encoder, since msgspec would quietly write NaN as null.
        return from_json(json.dumps(dict(arguments or {}), allow_nan=False).encode())
    except (TypeError, ValueError, RecursionError) as fault:
        raise UsageError(f"The arguments are not JSON: {fault}") from None


def storable(text: str) -> str:
    """Escapes half a surrogate pair, which neither a database nor a provider takes."""
    return text.encode(errors="backslashreplace").decode()
