"""The statements of operations/batch.py for PostgreSQL. Each takes all its rows as one JSON array.

A prepared plan may date from when a table was empty and any join was cheap. So an update finds each
row by its id in a subquery that `OFFSET 0` keeps apart, and then goes to it by its address.
"""

import re
from typing import Any

from msgspec import structs

from onceward.core.operation import Operation
from onceward.ledger.database import BatchSql
from onceward.ledger.operations import batch, records
from onceward.protocol import rawjson

_CASTS: dict[Any, str] = {bool: "bool", int: "int8", float: "float8", float | None: "float8"}
_TYPES: dict[str, Any] = {
    name: field.type
    for name, field in zip(records.COLUMN_NAMES, structs.fields(Operation), strict=True)
} | {"sent_at": float, "answered_at": float, "inline_arguments": bytes, "inline_result": bytes}

_ROWS = "jsonb_array_elements(?1) AS given"
_FOUND = f"{_ROWS}, LATERAL (SELECT ctid FROM operations WHERE id = given ->> 0 OFFSET 0) AS found"
_JSON_ESCAPE = re.compile(r"\\(?:u000[01]|.)")
_AS_STORED = {r"\u0000": r"\u0001\u0002", r"\u0001": r"\u0001\u0003"}


def _values(columns: tuple[str, ...]) -> list[str]:
    return [
        f"decode(given ->> {index}, 'base64')"
        if _TYPES.get(name) is bytes
        else f"(given ->> {index})::{_CASTS.get(_TYPES.get(name), 'text')}"
        for index, name in enumerate(columns)
    ]


def _as_json(value: Any) -> str:
    """Its strings are escaped as `dialect.escape` does it."""
    text = rawjson.encode(value).decode()
    if r"\u000" not in text:
        return text
    return _JSON_ESCAPE.sub(lambda found: _AS_STORED.get(found[0], found[0]), text)


POSTGRES = BatchSql(
    each_member="json_each_text",
    insert=f"""{batch.INSERT_INTO}
               SELECT {batch.CONSTANTS}, {", ".join(_values(batch.INSERTED))} FROM {_ROWS}""",
    finish=f"""UPDATE operations SET owner = NULL, answered = TRUE,
               ({", ".join(batch.FINISHED[1:])}) = ({", ".join(_values(batch.FINISHED)[1:])})
               FROM {_FOUND} WHERE operations.ctid = found.ctid""",
    # Written so that it does not match the index `undelivered`, which the plan would scan whole.
    deliver=f"""UPDATE operations SET delivery = 'done'
                FROM {_FOUND} WHERE operations.ctid = found.ctid AND delivery || '' = 'awaited'""",
    join_queues=f"""INSERT INTO locks (name, operation, exclusive)
                    SELECT given ->> 0, given ->> 1, (given ->> 2)::bool FROM {_ROWS}""",
    leave_queues=f"""DELETE FROM locks
                     WHERE operation = ANY (ARRAY(SELECT given ->> 0 FROM {_ROWS}))""",
    as_json=_as_json,
)
