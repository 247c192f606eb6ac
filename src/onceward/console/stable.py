"""`/api/v1`, for a team's own bot. The page decides through it too. `openapi.json` describes it."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Raw, Struct

from onceward.console import calls
from onceward.console.access import Rejected, Request
from onceward.core import approvers, recovered
from onceward.core.operation import State
from onceward.engine import decisions
from onceward.ledger import nodes
from onceward.ledger.database import Tx
from onceward.ledger.operations import records
from onceward.ledger.reports import fields, reports
from onceward.ledger.reports.reports import Wanted
from onceward.protocol.rawjson import Fields, plain

ACTIONS = ("approve", "deny", "resolve", "cancel")
MOST_READ = 2000  # Operations for one page of a list, of which the viewer may see only some.

_Name = Annotated[str, Meta(min_length=1, max_length=255, pattern=r"^[^\x00-\x1f]*$")]


class _Listing(Struct, frozen=True, forbid_unknown_fields=True):
    state: State | None = None
    conversation: _Name | None = None
    server: _Name | None = None
    tool: _Name | None = None
    principal: _Name | None = None
    before: Annotated[int, Meta(ge=0, le=2**62)] = 2**62
    limit: Annotated[int, Meta(ge=1, le=200)] = 50


class _Decision(Struct, frozen=True, forbid_unknown_fields=True):
    note: Annotated[str, Meta(max_length=2000)] = ""
    version: int | None = None  # Of the operation that the person looked at.
    on_behalf_of: _Name | None = None
    outcome: Literal["done", "not_done"] | None = None
    result: Raw = Raw(b"null")


async def listing(request: Request) -> Fields:
    asked = msgspec.convert(request.query, _Listing, strict=False)
    wanted = Wanted(
        [asked.state] if asked.state else [],
        conversation=asked.conversation,
        server=asked.server,
        tool=asked.tool,
        principal=asked.principal,
    )

    most = asked.limit if request.viewer.is_operator else MOST_READ

    def read(tx: Tx) -> Fields:
        condition, parameters = wanted.where(asked.before, request.viewer.confined_to)
        rows = tx.rows(
            f"""SELECT position, {records.COLUMNS} FROM operations WHERE {condition}
                AND position < ?1 AND (coalesce(principal = ?2, TRUE) OR approvers IS NOT NULL)
                ORDER BY position DESC LIMIT {most:d}""",
            *parameters,
        )
        found, before = [], None
        for position, *row in rows:
            if approvers.may_see(request.viewer, operation := records.from_row(tuple(row))):
                found.append(fields.of_operation(operation))
            if len(found) == asked.limit or (position == rows[-1][0] and len(rows) == MOST_READ):
                before = position
                break
        return {"operations": found, "before": before}

    await nodes.reap(request.ledger)
    return await request.ledger.read(read)


async def show(request: Request) -> Fields:
    def read(tx: Tx) -> Fields:
        report = reports.with_undo(tx, calls.visible(tx, request.viewer, request.subject).id)
        assert report is not None
        return fields.of_story(report, *reports.history(tx, request.subject))

    return await request.ledger.read(read)


async def decide(action: str, request: Request) -> Fields:
    """With `version`, a decision is refused if the operation has changed since it was shown."""
    ledger, viewer = request.ledger, request.viewer
    operation = await ledger.read(calls.visible, viewer, request.subject)
    given = msgspec.json.decode(request.body.decode(errors="replace") or "{}", type=_Decision)
    person = given.on_behalf_of
    actor = f"{person} (through {viewer.principal})" if person else viewer.principal
    if action == "cancel":
        return fields.of_operation(await decisions.cancel(ledger, operation, actor))
    decisions.require_right(viewer, operation, person)
    if given.version not in (None, operation.version):
        now = f"It is now {operation.state}: {operation.detail}"
        raise decisions.Refused(f"This call changed as you decided. {now}")
    if action != "resolve":
        decided = await decisions.approve(ledger, operation, action == "approve", actor, given.note)
        return fields.of_operation(decided)
    has_result = plain(given.result) is not None
    if given.outcome is None or (has_result and given.outcome != "done"):
        raise Rejected(400, 'Give an "outcome", done or not_done. Only done takes a "result"')
    try:
        result = recovered.as_answer(given.result) if has_result else None
    except ValueError as fault:
        raise Rejected(400, f'"result": {fault}') from None
    is_done = given.outcome == "done"
    return fields.of_operation(
        await decisions.resolve(ledger, operation, is_done, actor, given.note, result)
    )
