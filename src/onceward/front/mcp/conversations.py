"""Reads which conversation a request belongs to."""

from collections.abc import Mapping
from typing import Any

from onceward.protocol.jsonrpc import INVALID_PARAMS, RpcError
from onceward.protocol.rawjson import Fields, plain

META, HEADER = "onceward/conversation", "onceward-conversation"
_THREAD = "threadId"  # Codex's own name for it.


def conversation_in(meta: Fields, headers: Mapping[str, str] | None) -> str | None:
    """None if it has no name. `_meta` is the call's own, so it outranks a connection's header."""
    name = plain(meta.get(META))
    if name is None and headers:
        name = headers.get(HEADER)
    if name is None:
        thread = plain(meta.get(_THREAD))
        return thread if _is_fit(thread) else None  # Not ours to refuse.
    if not _is_fit(name):
        raise RpcError(INVALID_PARAMS, f"{META} must be 1 to 255 printable characters")
    return str(name)


def _is_fit(name: Any) -> bool:
    return type(name) is str and 0 < len(name) <= 255 and name.isprintable()
