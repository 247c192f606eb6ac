"""Finds the writes that a careful caller may not have heard of.

This only narrows the search for core/holds.py, so it may find too much but never too little.
"""

import re
from collections.abc import Collection, Sequence
from typing import Any

from onceward.core.holds import HEARD_AFTER, bare_key
from onceward.core.operation import Operation
from onceward.core.repeats import DELIVERY_TIMEOUT
from onceward.ledger.database import Connection, Row, Tx
from onceward.ledger.operations import records


def asked(call: Operation, repeat_window: float, waited: float) -> list[Any]:
    """A call as the queries below take it: one member of a JSON object, under its id."""
    uptime = call.created_at - call.clock_offset
    return [
        *(call.principal, call.server, call.tool, call.dedup_key, call.conversation),
        *(call.listener, call.tool_use, call.delivery_node, call.clock, bare_key(call)),
        *(uptime, call.created_at, repeat_window, uptime - waited - HEARD_AFTER),
    ]


_TEXTS = [f"(asked.value ->> {index})" for index in range(10)]
_PRINCIPAL, _SERVER, _TOOL, _DEDUP_KEY, _CONVERSATION = _TEXTS[:5]
_LISTENER, _TOOL_USE, _NODE, _CLOCK, _BARE_KEY = _TEXTS[5:]
_UPTIME, _WALL, _WINDOW, _HEARD_BY = (
    f"CAST(asked.value ->> {index} AS DOUBLE PRECISION)" for index in range(10, 14)
)

_AGE = f"CASE WHEN clock = {_CLOCK} THEN {_UPTIME} + clock_offset ELSE {_WALL} END - updated_at"
_ITS_TOOL = f"principal = {_PRINCIPAL} AND server = {_SERVER} AND tool = {_TOOL}"
# These two conditions are those of indexes.
_LOST = "(delivery = 'missed' OR lost_at IS NOT NULL)"
_AWAITED = "listener IS NOT NULL AND delivery = 'awaited'"

_NOTICE = "SELECT 1 FROM notices WHERE operation = operations.id"
_IS_TOLD = f"""{_NOTICE} AND notices.listener = {_LISTENER} AND notices.delivery = 'done'
    AND was_unknown = (state = 'unknown')
    AND (held IS NULL OR CASE WHEN notices.clock = {_CLOCK} THEN uptime ELSE 0 END <= {_HEARD_BY})
    LIMIT 1"""
_HAS_PASS = f"{_NOTICE} AND held = {_DEDUP_KEY} AND NOT is_used LIMIT 1"
_IS_LIKE_UNKNOWN = f"state = 'unknown' AND coalesce(bare_key, likeness) = {_BARE_KEY}"
_UNHEARD = f"""{_ITS_TOOL} AND {_LOST}
    AND (state NOT IN ('succeeded', 'failed', 'aborted') OR {_AGE} <= {_WINDOW})
    AND (coalesce(conversation = {_CONVERSATION}, TRUE) OR likeness = {_DEDUP_KEY})
    AND (({_IS_TOLD}) IS NULL OR ({_HAS_PASS}) = 1 OR {_IS_LIKE_UNKNOWN})"""
# Its node may have died without that being on record yet, or its caller has stopped reading.
_HAS_STALLED = f"answered AND {_AGE} >= {DELIVERY_TIMEOUT}"
_AT_RISK = f"{_AWAITED} AND (courier != {_NODE} OR {_HAS_STALLED})"
_STALLED = "stalled"  # In place of the node of such an answer.


def added_to(look: str) -> str:
    """A batch's one query, for a batch with careful calls. It takes them as one more
    parameter, and has two more columns: a call that needs a closer look, and a node whose answers
    are at risk."""
    parameter = 1 + max(map(int, re.findall(r"\?(\d+)", look)))
    calls = f"json_each(?{parameter}) AS asked"
    return f"""SELECT found.*, NULL, NULL FROM ({look}) AS found
    UNION ALL SELECT '', asked.key, NULL FROM {calls}
        WHERE (SELECT 1 FROM operations WHERE {_UNHEARD} LIMIT 1) = 1
        OR (SELECT 1 FROM operations WHERE tool_use = {_TOOL_USE} LIMIT 1) = 1
    UNION ALL SELECT DISTINCT '', NULL, CASE WHEN {_HAS_STALLED} THEN '{_STALLED}' ELSE courier END
        FROM (SELECT value FROM {calls} LIMIT 1) AS asked CROSS JOIN operations WHERE {_AT_RISK}
        AND (principal || '', server, tool) IN (
            SELECT {_PRINCIPAL}, {_SERVER}, {_TOOL} FROM {calls})"""


def in_question(connection: Connection, calls: Collection[str], rows: Sequence[Row]) -> set[str]:
    """The ids of the calls that need a closer look, from the rows of `added_to`."""
    at_risk = (node for _, _, node in rows if node is not None)
    if any(node == _STALLED or not connection.is_present(node) for node in at_risk):
        return set(calls)
    return {call for _, call, _ in rows if call is not None}


def candidates(tx: Tx, call: list[Any]) -> list[Operation]:
    """For one call, as `asked` gives it."""
    source = "SELECT operations.id FROM json_each(?1) AS asked CROSS JOIN operations WHERE"
    ids = f"{source} {_UNHEARD} UNION ALL {source} {_AT_RISK} AND {_ITS_TOOL}"
    given = tx.connection.batch_sql.as_json({"call": call})
    return records.select(tx, f"id IN ({ids}) ORDER BY position", given)
