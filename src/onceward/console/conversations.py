"""Conversations, as the page is given them. Only a call whose caller named one is in one."""

from onceward.console import calls
from onceward.console.access import Rejected
from onceward.core.callers import Caller
from onceward.ledger.database import Tx
from onceward.ledger.reports import overview
from onceward.protocol.rawjson import Fields

LISTED, CALLS = 100, 200

_IS_CHANGE = "effect != 'read' AND state IN ('succeeded', 'unknown', 'running')"
_MINE = "coalesce(principal = ?2, TRUE)"


def latest(tx: Tx, viewer: Caller) -> list[Fields]:
    """Of the ledger's latest calls, so that its cost is bounded."""
    rows = tx.rows(
        f"""SELECT conversation, count(*), sum(CASE WHEN {_IS_CHANGE} THEN 1 ELSE 0 END),
                   max(created_at)
            FROM operations WHERE position > ?1 AND conversation || '' != '' AND {_MINE}
            GROUP BY conversation || '', conversation ORDER BY max(position) DESC LIMIT {LISTED}""",
        *(overview.extent(tx)[1] - overview.STEP, viewer.confined_to),
    )
    return [
        {"name": name, "calls": count, "changes": int(changes), "at": at}
        for name, count, changes, at in rows
    ]


def one(tx: Tx, viewer: Caller, name: str) -> Fields:
    def newest(condition: str) -> list[str]:
        sql = f"""SELECT id FROM operations WHERE conversation = ?1 AND {_MINE} AND {condition}
                  ORDER BY position DESC LIMIT {CALLS + 1}"""
        return tx.column(sql, name, viewer.confined_to)

    changes, others = newest(_IS_CHANGE), newest(f"NOT ({_IS_CHANGE})")
    if not (changes or others):
        raise Rejected(404, "No call is in a conversation of this name")
    return {
        "name": name,
        "changes": calls.rows(tx, changes[:CALLS]),
        "others": calls.rows(tx, others[:CALLS]),
        "is_cut": max(len(changes), len(others)) > CALLS,
    }
