"""Checks values against a tool's JSON Schemas."""

import functools
import logging
from typing import Any

from msgspec import Raw

from onceward.core.text import one_line
from onceward.protocol.rawjson import encode, plain

log = logging.getLogger(__name__)

MAX_FAULTS = 20


def faults(schema: Any, value: Any) -> list[str]:
    """Each fault, with its path. None of them shows a value, since a value may be secret."""
    validator = _validator(encode(schema))
    if validator is None:
        return []
    try:
        errors = list(validator.iter_errors(plain(value)))
    except ValueError as fault:
        return [f"$: cannot be checked ({type(fault).__name__})"]
    return [f"{_path(error)}: {one_line(error.message)}" for error in errors[:MAX_FAULTS]]


def _path(error: Any) -> str:
    missing = getattr(error.kind, "property", None)
    steps = [*error.instance_path, *([missing] if isinstance(missing, str) else [])]
    return "$" + "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)


@functools.lru_cache(256)
def _validator(schema: bytes) -> Any:
    import jsonschema_rs  # Most set-ups never validate.

    try:
        return jsonschema_rs.validator_for(plain(Raw(schema)), retriever=_refuse, mask="the value")
    except (ValueError, jsonschema_rs.ReferencingError) as fault:
        log.warning("A tool's schema is unusable, so it is not checked: %s", one_line(str(fault)))
        return None


def _refuse(uri: str) -> Any:
    raise ValueError(f"{uri} is not fetched")
