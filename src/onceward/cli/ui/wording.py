"""Puts ids, times, calls and answers into plain words."""

import re
from collections.abc import Iterable
from datetime import date, datetime
from typing import Any

from onceward.cli.ui.output import json_text
from onceward.core.operation import Operation, State
from onceward.core.text import one_line
from onceward.ledger.reports.attention import Choice, resolving
from onceward.ledger.reports.reports import Report
from onceward.library.results import block_text
from onceward.protocol.rawjson import items, members, string

_UUID = re.compile(r"(?<=operation )(?:[0-9a-f]+-){4}[0-9a-f]{12}")


def short(operation_id: str) -> str:
    """The end of an id. Its start is a time, which neighbours share."""
    return operation_id[-8:]


def with_short_ids(reason: str) -> str:
    return _UUID.sub(lambda found: short(found[0]), reason)


def how_to_resolve(operation_id: str) -> str:
    return "Check whether it happened. " + " ; ".join(choices(resolving(operation_id)))


def choices(offered: Iterable[Choice]) -> list[str]:
    return [f"{choice.when}: {choice.command}" for choice in offered]


def clock(time: float) -> str:
    """Eight characters at most, in local time."""
    moment = datetime.fromtimestamp(time)
    return moment.strftime("%H:%M:%S" if moment.date() == date.today() else "%b %d")


def duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.1f} s" if seconds >= 1 else f"{max(seconds, 0) * 1000:.0f} ms"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def tool_name(operation: Operation) -> str:
    return one_line(f"{operation.server}/{operation.tool}")


def result_text(result: Any) -> str:
    """A tool's result as a person would read it. It is not yet safe to print."""
    body = members(result)
    if blocks := items(body.get("content")):
        return "\n".join(map(block_text, blocks))
    return json_text(body["structuredContent"]) if "structuredContent" in body else ""


def error_text(error: Any) -> str:
    body = members(error)
    return f"Error {json_text(body.get('code'))}: {string(body.get('message')) or ''}"


def outcome(report: Report) -> str:
    """The answer, or why there is none, on one line."""
    operation, payloads = report.operation, report.payloads
    if "result" in payloads:
        return one_line(result_text(payloads["result"]))
    if "error" in payloads:
        return one_line(error_text(payloads["error"]))
    if operation.answered:
        return "(no longer stored)"
    is_under_way = operation.state in (State.QUEUED, State.RUNNING)
    return with_short_ids(one_line((is_under_way and operation.progress) or operation.detail))
