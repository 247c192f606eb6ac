"""All that needs a person now, each with what to do about it. `status` and the console show this.

Nothing here is remembered from when the need arose: it is worked out from the present state.
"""

import json
import shlex
from collections.abc import Iterator

from msgspec import Struct

from onceward.core import approvers, needs
from onceward.core.agent_run import AgentRun, AgentState, call_key
from onceward.core.budgets import plain
from onceward.core.callers import Caller
from onceward.core.needs import Need
from onceward.core.operation import PLAN_SERVER, Delivery, Operation, State
from onceward.core.text import MASK, span
from onceward.ledger import alerts
from onceward.ledger.database import Tx
from onceward.ledger.operations import budgets, records
from onceward.ledger.reports import reports
from onceward.ledger.runs import agent_runs, plan_runs
from onceward.ledger.runs.plan_runs import PlanRun, RunState

MOST = 1000  # Of each kind.
CALLER_LEFT = "Its caller has stopped waiting, and may not come back for the result"


class Choice(Struct, frozen=True):
    """A command that works as it stands."""

    when: str
    command: str


class Item(Struct, frozen=True):
    need: Need
    subject: str  # The id of the operation, the run or the budget, or the server's name.
    title: str
    detail: str
    since: float | None
    choices: tuple[Choice, ...] = ()


def everything(tx: Tx, viewer: Caller) -> list[Item]:
    found = [item for each in undecided(tx, viewer, MOST) if (item := of_operation(each))]
    return found + others(tx, viewer)


def others(tx: Tx, viewer: Caller) -> list[Item]:
    """All but the calls that are to be approved or settled."""
    found = list(_conflicts(tx, viewer))
    runs = (run for run in plan_runs.unattended(tx)[:MOST] if viewer.sees(run.principal))
    found += filter(None, (of_plan_run(tx, run) for run in runs))
    agents = (run for run in agent_runs.stopped(tx, MOST) if viewer.sees(run.principal))
    found += filter(None, (of_agent_run(tx, run) for run in agents))
    return [*found, *_budgets(tx), *_servers(tx)] if viewer.is_operator else found


def undecided(tx: Tx, viewer: Caller, limit: int) -> list[Operation]:
    """The oldest that are unknown, and then the oldest that wait for approval."""
    mine = "(coalesce(principal = ?1, TRUE) OR approvers IS NOT NULL)"
    found = []
    for kind in (
        f"state = 'unknown' AND server != '{PLAN_SERVER}'",
        "state = 'waiting' AND pause = 'approval'",
    ):
        condition = f"state != 'succeeded' AND {kind} AND {mine} ORDER BY position LIMIT {MOST:d}"
        listed = records.select(tx, condition, viewer.confined_to)
        found += [it for it in listed if needs.of_operation(it) and approvers.may_see(viewer, it)][
            :limit
        ]
    return found


def of_operation(operation: Operation) -> Item | None:
    if (need := needs.of_operation(operation)) is None:
        return None
    short, detail = operation.id[-8:], operation.detail
    if need is Need.UNKNOWN:
        choices = resolving(operation.id)
    else:
        detail = CALLER_LEFT if operation.delivery is Delivery.MISSED else ""
        choices = _choice("To let it run", "approve", short), _choice("To refuse it", "deny", short)
    title = f"{operation.server}/{operation.tool}"
    return Item(need, operation.id, title, detail, operation.updated_at, choices)


def resolving(operation_id: str) -> tuple[Choice, Choice]:
    return (
        _choice("If it happened", "resolve", operation_id[-8:], "--done"),
        _choice("If it did not", "resolve", operation_id[-8:], "--not-done"),
    )


def of_plan_run(tx: Tx, run: PlanRun) -> Item | None:
    if run.owner or run.state not in (RunState.RUNNING, RunState.UNDOING, RunState.PAUSED):
        return None
    inputs = {} if run.is_whole else json.loads(run.inputs)
    # A secret is not stored, so each comes from the variable of its name.
    secrets = [f"--input={name}" for name, value in inputs.items() if value == MASK]
    resume, cancel = (("plan", verb, run.id[-8:], *secrets) for verb in ("resume", "cancel"))
    need, detail = Need.PLAN_PAUSED, run.pause
    choices: tuple[Choice, ...] = (
        _choice("To go on", *resume),
        _choice("To stop it" if run.is_undo else "To stop it and undo it", *cancel),
    )[: 1 if run.cause else 2]
    if run.state is not RunState.PAUSED:
        need, detail = Need.PLAN_ORPHANED, "Its process ended, and no node is at work on it"
    elif run.stuck:
        choices = (
            _choice("To try the undo again", *resume, "--retry-undo"),
            _choice("To go on without it", *resume, "--skip-undo"),
        )
    elif run.blocker and plan_runs.is_held_up(tx, run.id):
        choices = (*resolving(run.blocker), _choice("Then", *resume))
    elif run.blocker:
        detail = "The write that it waited for has been settled, so it can go on"
    return Item(need, run.id, run.name, detail, run.updated_at, choices)


def of_agent_run(tx: Tx, run: AgentRun) -> Item | None:
    choices: tuple[Choice, ...] = (
        (_choice("To go on", "agent", "resume", run.id[-8:]),) if run.options else ()
    )
    if agent_runs.is_orphaned(tx, run.id):
        detail = "Its process ended in the middle of its work"
        return Item(Need.AGENT_ORPHANED, run.id, run.goal[:200], detail, run.updated_at, choices)
    if run.state is not AgentState.PAUSED:
        return None
    detail, due = run.detail, agent_runs.due(tx, run.id)[:1]
    for call in filter(
        None,
        (records.by_key(tx, run.principal, call_key(run.id, it.turn, it.number)) for it in due),
    ):
        if needs.of_operation(call) is Need.UNKNOWN:
            choices = (*resolving(call.id), *choices)
        elif call.id in detail and call.state is not State.UNKNOWN and "OUTCOME_UNKNOWN" in detail:
            detail = "The write that it waited for has been settled, so it can go on"
    return Item(Need.AGENT_PAUSED, run.id, run.goal[:200], detail, run.updated_at, choices)


def _conflicts(tx: Tx, viewer: Caller) -> Iterator[Item]:
    """Nothing is left to decide, but someone may have acted on the wrong outcome."""
    sql = "SELECT subject, at FROM alerts WHERE type = ?1 AND at > ?2 ORDER BY position LIMIT ?3"
    rows = tx.rows(sql, Need.CONFLICT, tx.now - alerts.DAY, MOST)
    for operation_id, at in {row[0]: row[1] for row in rows}.items():
        if (operation := records.get(tx, operation_id)) and approvers.may_see(viewer, operation):
            said = [
                entry.reason for entry in reports.history(tx, operation_id)[0] if entry.conflict
            ]
            title, look = f"{operation.server}/{operation.tool}", operation_id[-8:]
            choices = (_choice("To see its history", "show", look),)
            yield Item(Need.CONFLICT, operation_id, title, "".join(said[-1:]), at, choices)


def _budgets(tx: Tx) -> Iterator[Item]:
    for account in (each for each in budgets.accounts(tx, MOST) if each.is_spent):
        title = f"{account.server}/{account.tools}" + (f" for {account.by}" if account.by else "")
        detail = f"{plain(account.left)} of {plain(account.limit)} in {span(account.per)} is left"
        yield Item(Need.BUDGET_SPENT, account.id, title, detail, None)


def _servers(tx: Tx) -> Iterator[Item]:
    told = {
        name: said
        for node in reports.all_nodes(tx)
        for name, said in node.servers.items()
        if said.startswith("down")
    }
    for name, said in told.items():
        choices = (_choice("For the cause and its fix", "doctor"),)
        yield Item(Need.SERVER_DOWN, name, name, said.partition(": ")[2], None, choices)


def _choice(when: str, *words: str) -> Choice:
    return Choice(when, shlex.join(["onceward", *words]))
