"""`onceward status`."""

from msgspec import Struct
from rich.text import Text

from onceward.cli.exits import Exit
from onceward.cli.opening import ledger_at
from onceward.cli.ui import fields, output, screen, wording
from onceward.core.operation import ACTIVE, Operation, Pause, State
from onceward.core.text import one_line
from onceward.ledger.database import Tx
from onceward.ledger.reports import reports
from onceward.ledger.reports.reports import Node
from onceward.ledger.runs import plan_runs
from onceward.ledger.runs.plan_runs import PlanRun, RunState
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


async def status(location: str | None, as_json: bool) -> Exit:
    async with ledger_at(location) as ledger:
        found = await ledger.read(_read, JSON_ROWS if as_json else TABLE_ROWS)
    if as_json:
        output.write_json(_as_fields(found))
    else:
        _draw_nodes(found)
        for state in _TITLES:
            _draw_operations(found, state)
        _draw_runs(found)
        if not (found.counts or found.runs):
            screen.draw("", "Nothing is running, waiting or in doubt.")
    has_paused = any(run.state is RunState.PAUSED for run in found.runs)
    return Exit.NEEDS_DECISION if found.counts.get(State.UNKNOWN) or has_paused else Exit.OK


def _read(tx: Tx, limit: int) -> _Status:
    by_state = {
        state: [
            _Open(operation, reports.waits_for(tx, operation) if state in ACTIVE else None)
            for operation in reports.oldest(tx, state, limit)
        ]
        for state in _TITLES
    }
    nodes, counts = reports.all_nodes(tx), reports.counts(tx)
    return _Status(tx.now, nodes, counts, by_state, plan_runs.unattended(tx))


def _as_fields(found: _Status) -> Fields:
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
                "needs": _needs(run),
            }
            for run in found.runs[:JSON_ROWS]
        ],
    }


def _draw_nodes(found: _Status) -> None:
    if not found.nodes:
        return screen.draw("No gateway is running on this ledger.")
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
        screen.draw(Text("  Check each, then: onceward resolve ID --done|--not-done", "yellow"))
    elif any(each.operation.pause is Pause.APPROVAL for each in listed):
        screen.draw(Text("  To decide: onceward show ID, then approve ID or deny ID", "yellow"))


def _draw_runs(found: _Status) -> None:
    if not found.runs:
        return
    table = screen.table("", "", "", "", folding=2)
    for run in found.runs[:TABLE_ROWS]:
        table.add_row(
            Text(f"  {wording.short(run.id)}", "dim"),
            wording.duration(found.now - run.updated_at),
            Text(one_line(run.name)),
            screen.text(wording.with_short_ids(_needs(run))),
        )
    screen.draw(
        screen.heading(f"Plan runs that are paused or cut short ({len(found.runs)})"), table
    )
    if (more := len(found.runs) - TABLE_ROWS) > 0:
        screen.draw(f"  And {more} more: onceward plan list")
    screen.draw(Text("  To go on: onceward plan show RUN, then resume RUN or cancel RUN", "yellow"))


def _needs(run: PlanRun) -> str:
    return run.pause or "No node is at work on it"


def _why(each: _Open) -> str:
    operation = each.operation
    if operation.state is State.UNKNOWN:
        return operation.detail
    progress = f", at {operation.progress}" if operation.progress else ""
    return each.waits_for or f"On node {operation.owner}{progress}"
