"""Checks values against a tool's JSON Schemas."""

import functools
import itertools
import logging
from collections.abc import Iterator
from typing import Any

from msgspec import Raw, Struct

from onceward.core.text import one_line
from onceward.protocol.rawjson import encode, plain

log = logging.getLogger(__name__)

MAX_FAULTS = 20  # In a sentence for a model.


class Fault(Struct, frozen=True):
    path: str
    message: str  # It shows no value, since a value may be secret.

    def __str__(self) -> str:
        return f"{self.path}: {self.message}"


def faults(schema: Any, value: Any) -> list[str]:
    return [str(fault) for fault in itertools.islice(find(schema, value, "$"), MAX_FAULTS)]


def find(schema: Any, value: Any, root: str) -> Iterator[Fault]:
    """Each fault, with its path from `root`."""
    validator = _validator(encode(schema))
    try:
        errors = validator.iter_errors(plain(value)) if validator else ()
    except ValueError as fault:
        yield Fault(root, f"cannot be checked ({type(fault).__name__})")
        return
    for error in errors:
        path = root + "".join(map(step, error.instance_path))
        match error.kind.name:
            case "required":
                yield Fault(path + step(error.kind.property), one_line(error.message))
            case "additionalProperties" | "unevaluatedProperties":
                for name in error.kind.unexpected:
                    yield Fault(path + step(name), "no such field is allowed")
            case _:
                yield Fault(path, one_line(error.message))


def step(member: str | int) -> str:
    """One step of a JSONPath."""
    if isinstance(member, int):
        return f"[{member}]"
    name = one_line(member, 200)
    return f".{name}" if name.replace("-", "_").isidentifier() else f"[{encode(name).decode()}]"


def compile_schema(schema: bytes) -> Any:
    """Raises ValueError."""
    import jsonschema_rs  # Most set-ups never validate.

    try:
        return jsonschema_rs.validator_for(plain(Raw(schema)), retriever=_refuse, mask="the value")
    except (ValueError, jsonschema_rs.ReferencingError) as fault:
        raise ValueError(one_line(str(fault))) from None


@functools.lru_cache(256)
def _validator(schema: bytes) -> Any:
    try:
        return compile_schema(schema)
    except ValueError as fault:
        log.warning("A tool's schema is unusable, so it is not checked: %s", fault)
        return None


def _refuse(uri: str) -> Any:
    raise ValueError(f"{uri} is not fetched")
