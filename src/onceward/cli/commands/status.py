"""`onceward status`."""

from msgspec import Struct
from rich.text import Text

from onceward.cli.exits import Exit
from onceward.cli.opening import ledger_at
from onceward.cli.ui import output, screen, wording
from onceward.core.budgets import Account, plain
from onceward.core.callers import LEDGER_OWNER
from onceward.core.needs import HEADLINES, Need
from onceward.core.operation import ACTIVE, Operation, Pause, State
from onceward.core.text import one_line, span
from onceward.ledger import alerts
from onceward.ledger.alerts import Hook
from onceward.ledger.database import Tx
from onceward.ledger.operations import budgets
from onceward.ledger.reports import attention, fields, reports
from onceward.ledger.reports.attention import Item
from onceward.ledger.reports.reports import Node
from onceward.ledger.runs import plan_runs
from onceward.ledger.runs.plan_runs import PlanRun
from onceward.protocol.rawjson import Fields

TABLE_ROWS, JSON_ROWS = 20, 1000  # For each state, so that a long queue hides nothing else.
_TITLES = {
    State.RUNNING: "Running",
    State.QUEUED: "Queued",
    State.WAITING: "Waiting for approval or input",
    State.UNKNOWN: "Unknown: these may or may not have happened",
}


class _Open(Struct, frozen=True):
    operation: Operation
    waits_for: str | None


class _Status(Struct, frozen=True):
    now: float
    nodes: list[Node]
    counts: dict[State, int]
    open: dict[State, list[_Open]]
    runs: list[PlanRun]  # Those that no node is at work on. They may hold locks.
    needs: list[Item]
    budgets: list[tuple[Account, Fields]]
    hooks: list[tuple[Hook, int]]  # With the backlog of each.


async def status(location: str | None, as_json: bool) -> Exit:
    async with ledger_at(location) as ledger:
        found = await ledger.read(_read, JSON_ROWS if as_json else TABLE_ROWS)
    if as_json:
        output.write_json(_as_fields(found))
    else:
        _draw_nodes(found)
        for state in _TITLES:
            _draw_operations(found, state)
        for need in (each for each in Need if each not in (Need.APPROVAL, Need.UNKNOWN)):
            _draw_needs(found, need)
        if not (found.counts or found.needs):
            screen.draw("", "Nothing is running, waiting or in doubt.")
        _draw_budgets(found)
        _draw_hooks(found)
    is_stuck = any(item.need is Need.PLAN_PAUSED for item in found.needs)
    return Exit.NEEDS_DECISION if found.counts.get(State.UNKNOWN) or is_stuck else Exit.OK


def _read(tx: Tx, limit: int) -> _Status:
    by_state = {
        state: [
            _Open(operation, reports.waits_for(tx, operation) if state in ACTIVE else None)
            for operation in reports.oldest(tx, state, limit)
        ]
        for state in _TITLES
    }
    nodes, counts = reports.all_nodes(tx), reports.counts(tx)
    accounts = [(each, budgets.as_fields(tx, each)) for each in budgets.accounts(tx, limit)]
    hooks = [(hook, alerts.backlog(tx, hook)) for hook in alerts.hooks(tx)]
    runs, needs = plan_runs.unattended(tx), attention.everything(tx, LEDGER_OWNER)
    return _Status(tx.now, nodes, counts, by_state, runs, needs, accounts, hooks)


def _as_fields(found: _Status) -> Fields:
    details = {item.subject: item.detail for item in found.needs}
    return {
        "nodes": [fields.of_node(node) for node in found.nodes],
        "counts": {state.value: found.counts.get(state, 0) for state in _TITLES},
        "operations": [
            fields.of_operation(each.operation)
            | {"waits_for": each.waits_for, "progress": each.operation.progress}
            for state in _TITLES
            for each in found.open[state]
        ],
        "plan_runs": [
            {
                "id": run.id,
                "key": run.key,
                "name": run.name,
                "state": run.state,
                "needs": details.get(run.id, run.pause),
            }
            for run in found.runs[:JSON_ROWS]
        ],
        "needs": [
            {"type": it.need, "id": it.subject, "title": it.title, "detail": it.detail}
            for it in found.needs
        ],
        "budgets": [shown for _, shown in found.budgets],
        "hooks": [
            {"label": hook.label, "pending": backlog, "error": hook.error or None}
            for hook, backlog in found.hooks
        ],
    }


def _draw_nodes(found: _Status) -> None:
    if not found.nodes:
        return screen.draw("No gateway is running on this ledger now. A client starts its own.")
    table = screen.table("NODE", "PID", "ROLE", "UP", "SERVERS", folding=1)
    for node in found.nodes:
        servers = "\n".join(f"{name}: {health}" for name, health in node.servers.items())
        cells = (node.id, str(node.pid), node.role, wording.duration(found.now - node.started_at))
        table.add_row(*map(screen.text, (*cells, servers)))
    return screen.draw(table)


def _draw_operations(found: _Status, state: State) -> None:
    if not (listed := found.open[state]):
        return
    table = screen.table("", "", "", "", folding=2)
    for each in listed:
        operation = each.operation
        table.add_row(
            Text.assemble("  ", screen.identity(operation)),
            wording.duration(found.now - operation.updated_at),
            Text(wording.tool_name(operation)),
            screen.text(wording.with_short_ids(_why(each))),
        )
    screen.draw(screen.heading(f"{_TITLES[state]} ({found.counts[state]})"), table)
    if (more := found.counts[state] - len(listed)) > 0:
        screen.draw(f"  And {more} more: onceward log --state {state}")
    if state is State.UNKNOWN:
        screen.draw(Text("  Check each, then: onceward resolve ID --done, or --not-done", "yellow"))
    elif any(each.operation.pause is Pause.APPROVAL for each in listed):
        screen.draw(Text("  To decide: onceward show ID, then approve ID or deny ID", "yellow"))


def _draw_needs(found: _Status, need: Need) -> None:
    if not (items := [item for item in found.needs if item.need is need]):
        return
    screen.draw(screen.heading(f"{HEADLINES[need]} ({len(items)})"))
    for item in items[:TABLE_ROWS]:
        name = wording.short(item.subject) + "  " if item.since else ""
        said = ". ".join(filter(None, (one_line(item.title), one_line(item.detail))))
        screen.draw(screen.text(f"  {name}{wording.with_short_ids(said)}"))
        screen.draw(
            *(Text(f"    {it}", "yellow") for it in wording.choices(item.choices)), wrap=False
        )
    if (more := len(items) - TABLE_ROWS) > 0:
        screen.draw(f"  And {more} more: onceward status --json")


def _draw_budgets(found: _Status) -> None:
    if not found.budgets:
        return
    table = screen.table("BUDGET", "FOR", "SPENT", "LIMIT", "PER", folding=2)
    for account, _ in found.budgets:
        amounts = plain(account.spent), plain(account.limit), span(account.per)
        table.add_row(
            *map(screen.text, (f"{account.server}/{account.tools}", account.by or "", *amounts))
        )
    screen.draw("", table)


def _draw_hooks(found: _Status) -> None:
    for hook, backlog in found.hooks:
        if backlog:
            cause = f". The last try failed: {hook.error}" if hook.error else ""
            said = f"{hook.label} has yet to take {wording.counted(backlog, 'notification')}{cause}"
            screen.draw("", screen.text(said, "yellow"))


def _why(each: _Open) -> str:
    operation = each.operation
    if operation.state is State.UNKNOWN:
        return operation.detail
    progress = f", at {operation.progress}" if operation.progress else ""
    if (item := attention.of_operation(operation)) and item.detail:
        return f"{each.waits_for}. {item.detail}"
    return each.waits_for or f"On node {operation.owner}{progress}"
