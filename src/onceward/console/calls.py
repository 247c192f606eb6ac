"""Operations, as the page is given them. Each field is named, so no digest or handle slips out."""

from collections.abc import Iterable, Mapping

from msgspec import Raw, structs

from onceward.console.access import Missing
from onceward.core import approvers, needs
from onceward.core.callers import Caller
from onceward.core.needs import HEADLINES, Need
from onceward.core.operation import ACTIVE, Operation, State
from onceward.core.text import one_line
from onceward.ledger.database import Tx
from onceward.ledger.operations import records, tally, undos
from onceward.ledger.reports import attention, overview, reports
from onceward.ledger.reports.attention import Item
from onceward.ledger.reports.overview import Excerpt
from onceward.ledger.runs import plan_runs
from onceward.library.results import result_text
from onceward.protocol.rawjson import Fields, members, string

UNDECIDED = 20  # Of each kind.
QUEUE = 50
# How many bytes of a payload are read for a row, for a card and for a call's own page.
IN_ROW, IN_CARD, IN_FULL = 1 << 14, 1 << 14, 1 << 18
PREVIEW = 200

_PLAIN = (
    *("id", "principal", "server", "tool", "key", "effect", "state", "pause", "code", "detail"),
    *("version", "redacted", "parent", "created_at", "updated_at", "deadline_at"),
    *("conversation", "source", "undoes"),
)
_DECISIONS: dict[Need | None, list[str]] = {
    Need.UNKNOWN: ["not_done", "done"],
    Need.APPROVAL: ["deny", "approve"],
}


def visible(tx: Tx, viewer: Caller, operation_id: str) -> Operation:
    operation = records.get(tx, operation_id)
    if operation is None or not approvers.may_see(viewer, operation):
        raise Missing("call")
    return operation


def rows(tx: Tx, ids: Iterable[str]) -> list[Fields]:
    found = filter(None, (records.get(tx, operation_id) for operation_id in ids))
    return [_row(tx, each, overview.excerpts(tx, each.id, IN_ROW)) for each in found]


def story(tx: Tx, viewer: Caller, operation_id: str) -> Fields:
    operation = visible(tx, viewer, operation_id)
    is_plan = operation.is_plan_call
    run = plan_runs.by_key(tx, operation.principal, operation.id) if is_plan else None

    def related(other: str, own: str) -> list[Fields]:
        sql = f"SELECT DISTINCT {other} FROM notices WHERE {own} = ?1 AND held IS NOT NULL LIMIT 5"
        found = filter(None, (records.get(tx, it) for it in tx.column(sql, operation.id)))
        return [_whole(tx, viewer, it, IN_CARD) for it in found if approvers.may_see(viewer, it)]

    return _whole(tx, viewer, operation, IN_FULL) | {
        "run": run.id if run else None,
        "held_by": related("operation", "carrier"),
        "held": related("carrier", "operation"),
    }


def need(item: Item | None) -> Fields | None:
    if item is None:
        return None
    kind = item.need
    shown = {
        "standing": kind.standing,
        "headline": HEADLINES[kind],
        "page": kind.page(item.subject),
    }
    return structs.asdict(item) | shown | {"type": kind}


def approvals(tx: Tx, viewer: Caller) -> list[Fields]:
    found = attention.undecided(tx, viewer, attention.MOST)
    theirs = [it for it in found if "approve" in _actions(viewer, it)]
    return [_whole(tx, viewer, it, IN_CARD) for it in theirs[:QUEUE]]


def _actions(viewer: Caller, operation: Operation) -> list[str]:
    """Only those that would be allowed."""
    offered = _DECISIONS.get(needs.of_operation(operation))
    if offered and approvers.refusal(viewer, operation) is None:
        return offered
    return ["cancel"] if operation.state in ACTIVE else []


def undecided(tx: Tx, viewer: Caller) -> list[Fields]:
    return [_whole(tx, viewer, one, IN_CARD) for one in attention.undecided(tx, viewer, UNDECIDED)]


def _row(tx: Tx, operation: Operation, payloads: Mapping[str, Excerpt]) -> Fields:
    history, attempts = reports.history(tx, operation.id)
    repeats, repeated_at = tally.repeats(tx, operation.id)
    arguments = payloads.get("arguments")
    return {name: getattr(operation, name) for name in _PLAIN} | {
        "effect": operation.shown_effect,
        "preview": _text(arguments)[: 2 * PREVIEW] if arguments else "",
        "outcome": one_line(_outcome(operation, payloads), PREVIEW),
        "undo": (undo := undos.of(tx, operation.id)) and {"id": undo.id, "state": undo.state},
        "history": history,
        "attempts": attempts,
        "repeats": repeats,
        "repeated_at": repeated_at,
    }


def _whole(tx: Tx, viewer: Caller, operation: Operation, length: int) -> Fields:
    payloads = overview.excerpts(tx, operation.id, length)
    return _row(tx, operation, payloads) | {
        "payloads": {kind: _payload(kind, excerpt) for kind, excerpt in payloads.items()},
        "need": need(attention.of_operation(operation)),
        "actions": _actions(viewer, operation),
        "refusal": approvers.refusal(viewer, operation),
        "answered": operation.answered,
        "locks": [{"label": lock.label, "declared": lock.declared} for lock in operation.locks],
        "after": operation.after,
        "node": operation.owner,
        "progress": operation.progress,
        "waits_for": reports.waits_for(tx, operation) if operation.state in ACTIVE else None,
    }


def _payload(kind: str, excerpt: Excerpt) -> Fields:
    """The JSON goes as text, since a browser's parser would round its numbers."""
    return {
        "json": _text(excerpt),
        "size": excerpt.size,
        "is_cut": excerpt.size > len(excerpt.body),
        "words": _words(kind, excerpt),
    }


def _text(excerpt: Excerpt) -> str:
    return excerpt.body.decode(errors="replace")


def _words(kind: str, excerpt: Excerpt) -> str | None:
    """An answer as a person would read it. None if that takes more than the excerpt has."""
    if kind == "arguments" or excerpt.size > len(excerpt.body):
        return None
    body = Raw(_text(excerpt))
    is_result = kind.endswith("result") or "content" in members(body)  # A kept error may be one.
    return result_text(body) if is_result else string(members(body).get("message"))


def _outcome(operation: Operation, payloads: Mapping[str, Excerpt]) -> str:
    for kind in ("result", "error"):
        if excerpt := payloads.get(kind):
            words = _words(kind, excerpt)
            return f"({excerpt.size:,} bytes)" if words is None else words
    if operation.answered:
        return "(no longer stored)"
    is_under_way = operation.state in (State.QUEUED, State.RUNNING)
    return (is_under_way and operation.progress) or operation.detail
