"""What the tools take, give and promise."""

from typing import Any

from mcp.types import Tool, ToolAnnotations

from onceward.servers.docs.files import REASONS
from onceward.servers.docs.front_matter import RESERVED

Schema = dict[str, Any]


def _object(required: Schema, optional: Schema | None = None, **more: Any) -> Schema:
    return {
        "type": "object",
        "properties": required | (optional or {}),
        "required": list(required),
        "additionalProperties": False,
        **more,
    }


def _text(longest: int, description: str) -> Schema:
    return {"type": "string", "minLength": 1, "maxLength": longest, "description": description}


def _number(most: int, default: int, description: str) -> Schema:
    bounds = {"minimum": 1, "maximum": most, "default": default}
    return {"type": "integer", **bounds, "description": description}


def _switch(description: str) -> Schema:
    return {"type": "boolean", "default": False, "description": description}


def _count(description: str) -> Schema:
    return {"type": "integer", "minimum": 0, "description": description}


def _fields(description: str, **more: Any) -> Schema:
    one = [{"type": "string", "maxLength": 2000}, {"type": "number"}, {"type": "boolean"}]
    value = {"anyOf": [*one, {"type": "array", "items": {"anyOf": one}, "maxItems": 100}]}
    shape = {"type": "object", "maxProperties": 20, "additionalProperties": value}
    return {**shape, "description": description, **more}


_STRING, _BOOLEAN = {"type": "string"}, {"type": "boolean"}
_SOURCE = _text(500, "The document's name, such as notes/refunds.md. No file is read or written.")
_NOTICES = {"type": "array", "items": _STRING, "description": "What limits this answer."}
_READS = ToolAnnotations(read_only_hint=True, idempotent_hint=True, open_world_hint=False)
_OVERWRITES = ToolAnnotations(
    read_only_hint=False, destructive_hint=True, idempotent_hint=True, open_world_hint=False
)

_RESULT = _object(
    {
        "content": _STRING,
        "metadata": {
            "type": "object",
            "description": "Where the passage is, and its document's front matter.",
            "properties": {
                "source": _STRING,
                "heading": _STRING,
                "page": {"type": "integer", "minimum": 1},
            },
            "required": ["source"],
        },
        "score": {"type": "number", "minimum": 0, "maximum": 1},
    }
)
_QUERY = Tool(
    name="query",
    title="Search the documents",
    description="Finds the passages that best answer a question or match keywords, best first.",
    annotations=_READS,
    input_schema=_object(
        {"query": _text(2000, "A question or keywords. Plain text: there are no operators.")},
        {
            "top_k": _number(100, 5, "How many passages to return at most."),
            "filters": _fields(
                "Metadata that a passage must have, under every name. A list means any of its "
                "values. A source that ends in / means that folder."
            ),
            "debug": _switch("Also return query_vector."),
        },
        examples=[
            {"query": "How long does a refund take?"},
            {"query": "退款需要多久", "top_k": 3, "filters": {"tags": "billing"}, "debug": False},
        ],
    ),
    output_schema=_object(
        {
            "results": {"type": "array", "items": _RESULT, "maxItems": 100},
            "ranking": {"type": "string", "enum": ["hybrid", "bm25"]},
            "notices": _NOTICES,
        },
        {
            "query_vector": {
                "type": "array",
                "items": {"type": "number"},
                "description": "Only with debug. Empty when there is no model.",
            }
        },
        examples=[
            {
                "results": [
                    {
                        "content": "A refund takes five working days.",
                        "metadata": {"source": "billing.md", "heading": "Refunds"},
                        "score": 0.62,
                    }
                ],
                "ranking": "hybrid",
                "notices": [],
            }
        ],
    ),
)
_ADD = Tool(
    name="add_document",
    title="Add a document",
    description="Stores text in the index, in place of any that was added under the same source. "
    "Files under the root are indexed without this.",
    annotations=_OVERWRITES,
    input_schema=_object(
        {"source": _SOURCE, "content": _text(1_000_000, "The whole text.")},
        {
            "format": {
                "type": "string",
                "enum": ["text", "markdown", "html"],
                "description": "By default, what the end of the source suggests, or else text.",
            },
            "metadata": _fields(
                "Fields to filter by.", propertyNames={"not": {"enum": [*RESERVED]}}
            ),
        },
        examples=[
            {
                "source": "notes/refunds.md",
                "content": "# Refunds\n\nA refund takes five working days.",
                "metadata": {"tags": ["billing"]},
            }
        ],
    ),
    output_schema=_object(
        {"source": _STRING, "chunks": _count("Its passages."), "replaced": _BOOLEAN},
        examples=[{"source": "notes/refunds.md", "chunks": 1, "replaced": False}],
    ),
)
_REMOVE = Tool(
    name="remove_document",
    title="Remove a document",
    description="Removes a document that add_document stored. It never deletes a file.",
    annotations=_OVERWRITES,
    input_schema=_object({"source": _SOURCE}, examples=[{"source": "notes/refunds.md"}]),
    output_schema=_object(
        {"source": _STRING, "removed": {**_BOOLEAN, "description": "False if it was not there."}},
        examples=[{"source": "notes/refunds.md", "removed": True}],
    ),
)
_DOCUMENT = _object(
    {
        "source": _STRING,
        "origin": {"type": "string", "enum": ["file", "added"]},
        "chunks": _count("Its passages."),
        "metadata": {"type": "object"},
    },
    {"skipped": {"type": "string", "enum": REASONS}, "detail": _STRING},
)
_LIST = Tool(
    name="list_documents",
    title="List the documents",
    description="Lists the indexed documents by source, a page at a time, with the index's state.",
    annotations=_READS,
    input_schema=_object(
        {},
        {
            "limit": _number(200, 50, "How many documents a page holds."),
            "cursor": _text(10_000, "The next_cursor of the page before."),
            "skipped": _switch("List the files that could not be indexed instead, and why."),
        },
        examples=[{"limit": 20}, {"skipped": True}],
    ),
    output_schema=_object(
        {
            "documents": {"type": "array", "items": _DOCUMENT, "maxItems": 200},
            "total": _count("Indexed documents."),
            "chunks": _count("Their passages."),
            "unembedded": _count("Passages that have no embedding."),
            "skipped": _object({}, {why: _count("Files.") for why in [*REASONS, "other_type"]}),
            "model": {"anyOf": [_STRING, {"type": "null"}]},
            "notices": _NOTICES,
        },
        {"next_cursor": _STRING},
        examples=[
            {
                "documents": [{"source": "a.md", "origin": "file", "chunks": 4, "metadata": {}}],
                "total": 1,
                "chunks": 4,
                "unembedded": 0,
                "skipped": {"binary": 1},
                "model": "Xenova/all-MiniLM-L6-v2",
                "notices": [],
            }
        ],
    ),
)
TOOLS = {tool.name: tool for tool in (_QUERY, _ADD, _REMOVE, _LIST)}
