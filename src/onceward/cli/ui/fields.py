"""What --json prints. Programs depend on these names."""

from collections.abc import Sequence

from onceward.core.envelope import context_id_in
from onceward.core.operation import Operation, State
from onceward.core.text import timestamp
from onceward.ledger.operations.records import KEPT_ERROR, RECOVERED_RESULT
from onceward.ledger.reports.reports import Attempt, Entry, Node, Report
from onceward.protocol.rawjson import Fields


def of_operation(operation: Operation) -> Fields:
    return {
        "id": operation.id,
        "state": operation.state,
        "server": operation.server,
        "tool": operation.tool,
        "key": operation.key,
        "context_id": context_id_in(operation.key),
        "source": operation.source,
        "effect": operation.shown_effect,
        "principal": operation.principal,
        "conversation": operation.conversation,
        "created_at": timestamp(operation.created_at),
        "updated_at": timestamp(operation.updated_at),
        "node": operation.owner,
        "code": operation.code,
        "detail": operation.detail,
        "redacted": operation.redacted,
    }


def of_report(report: Report) -> Fields:
    payloads = {kind: report.payloads.get(kind) for kind in ("arguments", "result", "error")}
    if report.operation.state is State.SUCCEEDED and not report.operation.answered:
        payloads["result"] = report.payloads.get(RECOVERED_RESULT)
    return of_operation(report.operation) | payloads


def of_story(report: Report, history: Sequence[Entry], attempts: Sequence[Attempt]) -> Fields:
    return of_report(report) | {
        "late_result": report.payloads.get("late result"),
        "late_error": report.payloads.get("late error"),
        "kept_error": report.payloads.get(KEPT_ERROR),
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
