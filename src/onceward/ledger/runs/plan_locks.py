"""The locks that a plan's run holds, and the cycles of waiting that holding them can close."""

from collections import defaultdict, deque
from collections.abc import Iterable

from onceward.core.operation import Lock
from onceward.ledger.database import Tx
from onceward.ledger.operations import locks
from onceward.ledger.runs import plan_runs
from onceward.ledger.runs.plan_runs import PlanRun


def acquire(tx: Tx, run: PlanRun) -> locks.Obstacle | None:
    """Joins the queues if it is not in them. None once the run holds all its locks."""
    locks.join(tx, run)
    if obstacle := locks.obstacle(tx, run):
        return obstacle
    plan_runs.change(tx, run, has_locks=True)
    return None


def fenced_by(tx: Tx, wanted: Iterable[Lock]) -> str | None:
    """An unknown write that keeps one of these locks."""
    sql = "SELECT operation FROM fences WHERE name = ?1"
    return next((found for lock in wanted for found in tx.column(sql, lock.name)), None)


def cycle_through(tx: Tx, run_id: str) -> list[str]:
    """Runs and operations that each wait for the next, and the last for `run_id`."""
    waits_for = _waits(tx)
    reached_from: dict[str, str] = {}
    frontier = deque([run_id])
    while frontier and run_id not in reached_from:
        waiter = frontier.popleft()
        for holder in waits_for[waiter]:
            if holder not in reached_from:
                reached_from[holder] = waiter
                frontier.append(holder)
    if run_id not in reached_from:
        return []
    cycle = [reached_from[run_id]]
    while cycle[-1] != run_id:
        cycle.append(reached_from[cycle[-1]])
    return cycle[::-1]


def _waits(tx: Tx) -> dict[str, list[str]]:
    """A run waits for its steps, and an entry of a queue for the nearest that conflict."""
    waits_for: dict[str, list[str]] = defaultdict(list)
    writer: dict[str, list[str]] = defaultdict(list)
    readers: dict[str, list[str]] = defaultdict(list)
    for name, holder, exclusive, parent in tx.rows(
        """SELECT name, operation, exclusive, parent
           FROM locks LEFT JOIN operations ON id = operation ORDER BY locks.position"""
    ):
        if parent:
            waits_for[parent].append(holder)
        waits_for[holder] += writer[name]
        if exclusive:
            waits_for[holder] += readers.pop(name, [])
            writer[name] = [holder]
        else:
            readers[name].append(holder)
    return waits_for


def break_cycle(tx: Tx, run_id: str) -> None:
    """Ends a deadlock through this run, if there is one, in the way that loses least work."""
    if not (cycle := cycle_through(tx, run_id)):
        return
    runs = {run.id: run for member in cycle if (run := plan_runs.get(tx, member))}
    if waiting := next((run for run in runs.values() if not run.has_locks), None):
        locks.leave(tx, waiting.id)  # It has done nothing, so it only goes to the back.
        locks.join(tx, waiting)
        tx.signal(waiting.topic)
    elif going := [run for run in runs.values() if run.cause is None]:
        victim = max(going, key=lambda run: run.created_at)
        start = cycle.index(victim.id)
        chain = ", which waits for ".join(
            f"plan run {member} ({runs[member].name}, holding {_labels(runs[member])})"
            if member in runs
            else f"operation {member}"
            for member in cycle[start + 1 :] + cycle[:start]
        )
        cause = f"Deadlock: it holds {_labels(victim)} and waits for {chain}, which waits for it"
        plan_runs.stop(tx, victim.id, cause, None, False)
    else:
        plan_runs.withdraw(tx, cycle[1])  # All are undoing, so a person must choose.


def _labels(run: PlanRun) -> str:
    return " and ".join(lock.label for lock in run.locks)
