"""Stands in for a write's lost answer, with what a reconcile rule or a person gave."""

from typing import Any

from onceward.protocol import mcp
from onceward.protocol.jsonrpc import Answer
from onceward.protocol.rawjson import Fields, as_object, encode, items, members, plain, string


def as_answer(value: Any) -> Answer:
    """A tool result stays one, another object is structured content, and the rest is text.

    Raises ValueError.
    """
    fields = as_object(value)
    if fields is None or not _is_tool_result(fields):
        text = string(value)
        body: Fields = {"content": [mcp.text_block(_as_text(value) if text is None else text)]}
        return Answer(body if fields is None else {**body, "structuredContent": fields})
    if plain(fields.get("isError")) is True:
        raise ValueError("the result of a write that happened cannot have `isError`")
    if "structuredContent" not in fields:
        return Answer({"content": fields["content"]})
    structured = fields["structuredContent"]
    content = items(fields.get("content")) or [mcp.text_block(_as_text(structured))]
    return Answer({"content": content, "structuredContent": structured})


def _is_tool_result(fields: Fields) -> bool:
    if "content" not in fields:
        return as_object(fields.get("structuredContent")) is not None
    is_list = isinstance(plain(fields["content"]), list)
    return is_list and all(string(members(it).get("type")) for it in items(fields["content"]))


def _as_text(value: Any) -> str:
    return encode(value).decode()
