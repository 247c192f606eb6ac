"""What --json prints, and the API gives. Programs depend on these names."""

from collections.abc import Sequence

from onceward.core.operation import State
from onceward.core.text import timestamp
from onceward.ledger.operations.public import of_operation as of_operation
from onceward.ledger.operations.records import KEPT_ERROR, RECOVERED_RESULT
from onceward.ledger.operations.undos import BEFORE
from onceward.ledger.reports.reports import Attempt, Entry, Node, Report
from onceward.protocol.rawjson import Fields


def of_report(report: Report) -> Fields:
    return of_operation(report.operation) | payloads_of(report)


def payloads_of(report: Report) -> Fields:
    payloads = {kind: report.payloads.get(kind) for kind in ("arguments", "result", "error")}
    if report.operation.state is State.SUCCEEDED and not report.operation.answered:
        payloads["result"] = report.payloads.get(RECOVERED_RESULT)
    return payloads


def of_story(report: Report, history: Sequence[Entry], attempts: Sequence[Attempt]) -> Fields:
    return of_report(report) | {
        "late_result": report.payloads.get("late result"),
        "late_error": report.payloads.get("late error"),
        "kept_error": report.payloads.get(KEPT_ERROR),
        "before": report.payloads.get(BEFORE),
        "undo": report.undo and {"id": report.undo.id, "state": report.undo.state},
        "locks": [lock.label for lock in report.operation.locks],
        "after": report.operation.after,
        "attempts": [_of_attempt(attempt) for attempt in attempts],
        "history": [_of_entry(entry) for entry in history],
        "conflict": next((entry.reason for entry in reversed(history) if entry.conflict), None),
    }


def of_node(node: Node) -> Fields:
    return {
        "id": node.id,
        "pid": node.pid,
        "role": node.role,
        "started_at": timestamp(node.started_at),
        "servers": node.servers,
    }


def _of_attempt(attempt: Attempt) -> Fields:
    return {
        "number": attempt.number,
        "began_at": timestamp(attempt.began_at),
        "ended_at": None if attempt.ended_at is None else timestamp(attempt.ended_at),
        "result": attempt.result,
    }


def _of_entry(entry: Entry) -> Fields:
    return {
        "at": timestamp(entry.at),
        "state": entry.state,
        "actor": entry.actor,
        "reason": entry.reason,
    }
