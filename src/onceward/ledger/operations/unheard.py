"""Finds the writes that a careful caller may not have heard of.

This only narrows the search for core/holds.py, so it may find too much but never too little.
"""

import re
from collections.abc import Collection, Sequence

from msgspec import Struct, structs

from onceward.core.holds import HEARD_AFTER, bare_key
from onceward.core.operation import Operation
from onceward.core.repeats import DELIVERY_TIMEOUT
from onceward.ledger.database import Connection, Row, Tx
from onceward.ledger.operations import records


class Asked(Struct, frozen=True, array_like=True, gc=False):
    """A call as the queries below take it: one member of a JSON object, under the call's id."""

    principal: str
    server: str
    tool: str
    dedup_key: str
    bare_key: str
    conversation: str | None
    listener: str | None
    tool_use: str | None
    node: str | None
    clock: str | None
    uptime: float
    wall: float
    repeat_window: float
    heard_by: float  # A hold must have gone out by this uptime for the call to have heard it.


def asked(call: Operation, repeat_window: float, waited: float) -> Asked:
    uptime = call.created_at - call.clock_offset
    return Asked(
        *(call.principal, call.server, call.tool, call.dedup_key, bare_key(call)),
        *(call.conversation, call.listener, call.tool_use, call.delivery_node, call.clock),
        *(uptime, call.created_at, repeat_window, uptime - waited - HEARD_AFTER),
    )


def _calls(parameter: int) -> str:
    """The table `calls`. It is materialized, or the JSON would be parsed for each row compared."""
    columns = [
        f"CAST(value ->> {index} AS {'DOUBLE PRECISION' if field.type is float else 'TEXT'})"
        f" AS {field.name}"
        for index, field in enumerate(structs.fields(Asked))
    ]
    return f"""WITH calls AS MATERIALIZED (
        SELECT key AS id, {", ".join(columns)} FROM json_each(?{parameter}))"""


# Below, `c` is a call, `o` an earlier operation and `n` a notice about that one.
_AGE = "CASE WHEN o.clock = c.clock THEN c.uptime + o.clock_offset ELSE c.wall END - o.updated_at"
# These two conditions are those of indexes.
_LOST = "(o.delivery = 'missed' OR o.lost_at IS NOT NULL)"
_AWAITED = "o.listener IS NOT NULL AND o.delivery = 'awaited'"

_NOTICE = "SELECT 1 FROM notices AS n WHERE n.operation = o.id"
_IS_TOLD = f"""{_NOTICE} AND n.listener = c.listener AND n.delivery = 'done'
    AND n.was_unknown = (o.state = 'unknown')
    AND (n.held IS NULL OR CASE WHEN n.clock = c.clock THEN n.uptime ELSE 0 END <= c.heard_by)
    LIMIT 1"""
_HAS_PASS = f"{_NOTICE} AND n.held = c.dedup_key AND NOT n.is_used LIMIT 1"
_IS_LIKE_UNKNOWN = "o.state = 'unknown' AND coalesce(o.bare_key, o.likeness) = c.bare_key"
_UNHEARD = f"""o.principal = c.principal AND o.server = c.server AND o.tool = c.tool AND {_LOST}
    AND (o.state NOT IN ('succeeded', 'failed', 'aborted') OR {_AGE} <= c.repeat_window)
    AND (coalesce(o.conversation = c.conversation, TRUE) OR o.likeness = c.dedup_key)
    AND (({_IS_TOLD}) IS NULL OR ({_HAS_PASS}) = 1 OR {_IS_LIKE_UNKNOWN})"""
# Its node may have died without that being on record yet, or its caller has stopped reading.
_HAS_STALLED = f"o.answered AND {_AGE} >= {DELIVERY_TIMEOUT}"
# Its tool is compared in a way that leaves `awaited_by_listeners` as the only index to use.
_AT_RISK = f"""{_AWAITED} AND (o.courier != c.node OR {_HAS_STALLED})
    AND (o.principal || '', o.server || '', o.tool || '') IN (
        SELECT principal, server, tool FROM calls)"""
_STALLED = "stalled"  # In place of the node of such an answer.

# The limit tells SQLite that there is one call. For many, it would first index the whole table.
_FIRST = "(SELECT * FROM calls LIMIT 1) AS c CROSS JOIN operations AS o"
_CANDIDATES = f"""id IN ({_calls(1)} SELECT o.id FROM {_FIRST} WHERE {_UNHEARD}
    UNION ALL SELECT o.id FROM {_FIRST} WHERE {_AT_RISK}) ORDER BY position"""


def added_to(look: str) -> str:
    """A batch's one query, for a batch with careful calls.

    It takes them as one more parameter, and has two more columns: a call that needs a closer look,
    and a node whose answers are at risk. The calls of a batch share their node and nearly their
    time, so for that column the first stands for all.
    """
    parameter = 1 + max(map(int, re.findall(r"\?(\d+)", look)))
    return f"""{_calls(parameter)} SELECT found.*, NULL, NULL FROM ({look}) AS found
    UNION ALL SELECT '', c.id, NULL FROM calls AS c
        WHERE (SELECT 1 FROM operations AS o WHERE {_UNHEARD} LIMIT 1) = 1
        OR (SELECT 1 FROM operations AS o WHERE o.tool_use = c.tool_use LIMIT 1) = 1
    UNION ALL SELECT DISTINCT '', NULL, CASE WHEN {_HAS_STALLED} THEN '{_STALLED}' ELSE courier END
        FROM {_FIRST} WHERE {_AT_RISK}"""


def in_question(connection: Connection, calls: Collection[str], rows: Sequence[Row]) -> set[str]:
    """The ids of the calls that need a closer look, from the rows of `added_to`."""
    at_risk = (node for _, _, node in rows if node is not None)
    if any(node == _STALLED or not connection.is_present(node) for node in at_risk):
        return set(calls)
    return {call for _, call, _ in rows if call is not None}


def candidates(tx: Tx, call: Asked) -> list[Operation]:
    return records.select(tx, _CANDIDATES, tx.connection.batch_sql.as_json({"call": call}))
