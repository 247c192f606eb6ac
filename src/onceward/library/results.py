"""What a program gets back: a tool's description, and its result."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from msgspec import Raw

from onceward.protocol.rawjson import encode, items, members, plain, string


@dataclass(frozen=True, kw_only=True)
class Tool:
    """A tool, under the name that `call` takes."""

    name: str
    description: str
    input_schema: dict[str, Any]
    server: str | None = None  # None for the two tools of a context.
    effect: Literal["read", "idempotent", "write"] = "write"
    json: bytes = field(default=b"{}", repr=False)  # Its whole definition.


@dataclass(frozen=True, kw_only=True)
class Result:
    """A tool's result."""

    json: bytes  # All of it, with every number as the server wrote it.
    operation: str | None  # The id that `onceward show` takes.
    replayed: bool  # An earlier call did the work.

    @cached_property
    def text(self) -> str:
        """The text blocks, with a short label in place of each block that is not text."""
        return result_text(Raw(self.json))

    @cached_property
    def content(self) -> list[dict[str, Any]]:
        return [plain(block) for block in items(members(Raw(self.json)).get("content"))]

    @cached_property
    def structured(self) -> Any:
        """`structuredContent`, or None."""
        return plain(members(Raw(self.json)).get("structuredContent"))


def result_text(result: Any) -> str:
    """A tool's result as a person would read it. It is not yet safe to print."""
    body = members(result)
    if blocks := items(body.get("content")):
        return "\n".join(map(block_text, blocks))
    if "structuredContent" not in body:
        return ""
    return encode(body["structuredContent"]).decode(errors="replace")


def block_text(block: Any) -> str:
    block = members(block)
    inner = members(block.get("resource")) or block
    if (text := string(inner.get("text"))) is not None:
        return text
    about = (block.get("type"), inner.get("mimeType"), inner.get("uri"))
    return f"[{' '.join(filter(None, map(string, about)))}]"
