"""Runs the changes of one commit. This file is a plain write's whole stay in the ledger.

A plain write is three changes: `admission.admit`, `transitions.record_answer` and
`delivery.delivered`. Each of those functions is complete by itself, and holds all the rules. But
most calls give the rules nothing to decide, and one query can show that for a whole batch. Such a
call is then one row, written three times:

    admit     INSERT  the operation as running, with its arguments
    finish    UPDATE  its outcome, with its result
    deliver   UPDATE  that its caller has the answer

Every other call is passed to the function that was handed in. The SQL here is SQLite's, and
postgres/batch.py has the same statements for PostgreSQL.
"""

import asyncio
import functools
import itertools
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from msgspec import Struct, structs

from onceward.core.operation import (
    ANSWERED,
    READ,
    RUNNING,
    AttemptResult,
    Operation,
    State,
    Transition,
    apply,
)
from onceward.core.repeats import RUN
from onceward.ledger.database import BatchSql, Connection, LedgerError, Row, Tx
from onceward.ledger.operations import admission, budgets, delivery, records, transitions, unheard
from onceward.ledger.operations.records import Stored
from onceward.ledger.streams import streams
from onceward.protocol import rawjson

INLINE_SIZE = 1000  # Bytes. A larger payload stays out of the row, which each update copies.

# The two entries that the view `all_history` derives from the row.
SENT_AT_ONCE = "Admitted and sent"
SUCCEEDED = Transition(State.SUCCEEDED, "The server answered", attempt=AttemptResult.ANSWERED)

# What every operation has when it is sent as soon as it is admitted. Each parameter takes time, so
# these are in the statement itself.
_SAME_IN_ALL = {
    "after": "'[]'",
    "state": "'running'",
    **dict.fromkeys(["version", "attempts"], "1"),
    **dict.fromkeys(["approved", "answered", "is_task"], "FALSE"),
    "claimed_at": "0",
}
_UNSET_IN_ALL = (
    *("code", "pause", "lost_at", "stopped_by", "resume", "progress"),
    *("parent", "is_session", "undoes"),
)
_ITS_OWN = {
    field: column
    for field, column in zip(Operation.__struct_fields__, records.COLUMN_NAMES, strict=True)
    if field not in (*_SAME_IN_ALL, *_UNSET_IN_ALL, "locks")
}
_own_values = attrgetter(*_ITS_OWN)
INSERTED = (*_ITS_OWN.values(), "locks", "sent_at", "sent_by", "inline_arguments")
INSERT_INTO = f"INSERT INTO operations ({','.join([*_SAME_IN_ALL, *INSERTED])})"
CONSTANTS = ",".join(_SAME_IN_ALL.values())

# What an answer changes in a running operation that is not in doubt, besides its owner.
_OUTCOME = (
    "state",
    "code",
    "detail",
    "version",
    "updated_at",
    "deadline_at",
    "clock",
    "clock_offset",
)
FINISHED = ("id", *_OUTCOME, "answered_at", "answered_by", "inline_result")
_outcome_of = attrgetter("id", *_OUTCOME)

# What needs a closer look, among the members of a JSON object that is called `asked`.
_IS_CONTESTED = (
    # A key that is taken.
    "(SELECT 1 FROM operations WHERE principal = asked.value AND key = asked.key) = 1",
    # The dedup key of an undelivered write.
    "(SELECT 1 FROM operations WHERE likeness = asked.key AND delivery != 'done' LIMIT 1) = 1",
    # A lock with a queue or a fence.
    """(SELECT 1 FROM locks WHERE name = asked.key AND operation != asked.value LIMIT 1) = 1
       OR (SELECT 1 FROM fences WHERE name = asked.key LIMIT 1) = 1""",
    # An operation that is not as its owner last saw it.
    """(SELECT version || ' ' || run || ' ' || delivery = asked.value AND owner IS NOT NULL
            AND state = 'running' AND stopped_by IS NULL AND claimed_at = 0 AND NOT is_task
        FROM operations WHERE id = asked.key) IS NOT TRUE""",
)


@functools.cache
def look_query(each_member: str, is_asked: tuple[bool, ...], *, with_care: bool) -> str:
    """A batch's one query, with only those parts of `_IS_CONTESTED` that the batch asks about.

    It also gives a null if a node of format 1, which cannot read the compact rows, is on record.
    """
    parts = [
        f"SELECT asked.key FROM {each_member}(?{number}) AS asked WHERE {condition}"
        for number, condition in enumerate(itertools.compress(_IS_CONTESTED, is_asked), 1)
    ]
    query = " UNION ALL ".join([*parts, f"SELECT NULL FROM {records.OLD_NODES}"])
    return " ".join((unheard.added_to(query) if with_care else query).split())


# The driver hashes a statement's text for every row, so these two have no spaces to spare.
SQLITE = BatchSql(
    each_member="json_each",
    insert=f"{INSERT_INTO} VALUES ({CONSTANTS}{',?' * len(INSERTED)})",
    finish="UPDATE operations SET owner=NULL,answered=TRUE,"
    + ",".join(f"{name}=?{number}" for number, name in enumerate(FINISHED[1:], 2))
    + " WHERE id=?1",
    deliver="UPDATE operations SET delivery = 'done' WHERE id = ?1 AND delivery = 'awaited'",
    join_queues="INSERT INTO locks (name, operation, exclusive) VALUES (?1, ?2, ?3)",
    leave_queues="DELETE FROM locks WHERE operation = ?1",
    as_json=lambda value: rawjson.encode(value).decode(),
)


class Change(Struct):
    """A function of a transaction, waiting for its commit."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    give_up_at: float
    done: asyncio.Future[Any] | None = None  # None if nobody waits for it.
    is_durable: bool = False
    number: int | None = None  # The same in each try, if it must know of earlier tries.
    failures: int = 0  # Earlier tries. Each may have been stored, although it reported an error.
    runs_alone: bool = False
    result: Any = None

    def run(self, tx: Tx, *more: Any) -> None:
        tx.change_number, tx.is_retry = self.number, self.failures > 0
        self.result = self.function(tx, *self.arguments, *more)


class BadChange(Exception):
    """A change raised `fault`, so the transaction must be rolled back. In a group, any may have."""

    def __init__(self, culprit: Change | None, fault: Exception) -> None:
        self.culprit, self.fault = culprit, fault


def run(changes: list[Change], connection: Connection, begin: Callable[[], Tx]) -> Tx:
    """Runs the changes, and sets each one's result.

    Neighbouring changes of the usual kinds form a group. Any other change runs by itself, and
    nothing moves past it. The first group looks before `begin`, so that on PostgreSQL its query
    shares the round trip that takes the write lock.
    """
    steps: list[Change | _Group] = []
    group = None
    for change in changes:
        if change.runs_alone or (kind := _KINDS.get(change.function)) is None:
            steps.append(change)
            group = None
            continue
        if group is None:
            steps.append(group := _Group())
        group.changes[kind].append(change)
    if isinstance(steps[0], _Group):
        _blame(steps[0], steps[0].look, connection)
    tx = begin()
    for step in steps:
        _blame(step, step.run, tx)
    for write in tx.unwritten.values():
        write()
    return tx


def _blame(step: "Change | _Group", action: Callable[[Any], None], argument: object) -> None:
    try:
        action(argument)
    except LedgerError:
        raise
    except Exception as fault:
        raise BadChange(step if isinstance(step, Change) else None, fault) from fault


_DELIVER, _ADMIT, _FINISH, _OPEN_STREAM, _APPEND = range(5)
_KINDS: dict[Callable[..., Any], int] = {
    delivery.delivered: _DELIVER,
    admission.admit: _ADMIT,
    admission.note: _ADMIT,
    transitions.record_answer: _FINISH,
    # These touch no operation. They come with each call that asks for progress over HTTP.
    streams.create: _OPEN_STREAM,
    streams.link: _OPEN_STREAM,
    streams.append: _APPEND,
}


class _Group:
    """Changes that run kind by kind, and in their own order within each kind.

    That is safe because nobody has heard any of their results yet, so they could as well have come
    in this order. A read is sent before it is admitted, so its admission and its finish can share
    a batch. That is why finishing comes last.

    The loops below run for every call, so they call no Python function that they can do without.
    """

    def __init__(self) -> None:
        self.changes: list[list[Change]] = [[], [], [], [], []]
        self._has_looked = self._has_old_nodes = False
        self._contested: set[str | None] = set()  # What `look` found, and what the group has taken.
        # For each operation to finish, its row as its owner saw it. None if that will not do.
        self._expected: dict[str, str | None] = {}
        self._admitted: set[str] = set()  # Those that this group inserted, just as expected.
        self._may_be_held: set[str] = set()

    def look(self, connection: Connection) -> None:
        """Asks once about everything that the group touches.

        The answer holds until the commit, because the write lock keeps other nodes out. Where two
        calls name one key or lock, it asks for the first. The second finds it taken by the first.
        """
        self._has_looked = True
        keys: dict[str, str] = {}
        dedup_keys: dict[str, None] = {}
        locks: dict[str, str] = {}
        careful: dict[str, unheard.Asked] = {}
        expected = self._expected
        for change in self.changes[_ADMIT]:
            call = (request := change.arguments[0]).operation
            if request.care and (request.care.confirms_repeats or request.care.history):
                self._may_be_held.add(call.id)
            elif request.care:
                careful[call.id] = unheard.asked(call, request.repeat_window, request.waited)
            if call.key is not None:
                keys.setdefault(call.key, call.principal)
            elif call.effect is not READ:
                dedup_keys[call.dedup_key] = None
            for lock in call.locks:
                locks.setdefault(lock.name, call.id)
        for change in self.changes[_FINISH]:
            operation_id, token, transition, _, _, known = change.arguments
            is_running = known and known.state is RUNNING and known.lost_at is None
            is_final = transition.state in ANSWERED and not transition.leaves_doubt
            if is_running and is_final and operation_id not in expected:
                expected[operation_id] = f"{known.version} {token} {known.delivery}"
                for lock in known.locks:
                    locks.setdefault(lock.name, operation_id)
            else:
                expected[operation_id] = None
        if expected or self.changes[_ADMIT]:
            sql = connection.batch_sql
            asked = keys, dedup_keys, locks, expected
            query = look_query(sql.each_member, (*map(bool, asked),), with_care=bool(careful))
            rows = connection.rows(query, *map(sql.as_json, filter(None, (*asked, careful))))
            if careful:
                self._may_be_held |= unheard.in_question(connection, careful, rows)
            self._contested = {row[0] for row in rows}
            self._has_old_nodes = None in self._contested

    def run(self, tx: Tx) -> None:
        delivered, admitted, finished, opened, appended = self.changes
        if not self._has_looked:
            self.look(tx.connection)
        if delivered:
            rows = [change.arguments for change in delivered]
            tx.connection.run_many(tx.connection.batch_sql.deliver, rows)
        if admitted:
            self._admit(tx)
        if finished:
            self._finish(tx)
        for change in opened:
            change.run(tx)
        if appended:
            totals = streams.totals_of(tx, [change.arguments[0] for change in appended])
            for change in appended:
                change.run(tx, totals.pop(change.arguments[0], None))

    def _admit(self, tx: Tx) -> None:
        """Inserts the calls that have nothing earlier to consider, and passes on the others.

        Each call adds its key, its dedup key and its locks to what is contested. So of two equal
        calls in one batch the second is judged by `admission.admit`, with the first on record.
        """
        contested, has_old_nodes = self._contested, self._has_old_nodes
        rows: list[Row] = []
        lock_rows: list[Row] = []
        for change in self.changes[_ADMIT]:
            request = change.arguments[0]
            call, first = request.operation, request.first
            is_write = call.effect is not READ
            if call.key is None:
                has_earlier = is_write and call.dedup_key in contested
            else:
                has_earlier = call.key in contested or call.key[:5] == admission.STEP_KEY
                contested.add(call.key)
            if is_write:
                contested.add(call.dedup_key)
            for lock in call.locks:
                has_earlier = has_earlier or lock.name in contested
                contested.add(lock.name)

            has_earlier = has_earlier or call.id in self._may_be_held
            if has_earlier or call.after or call.parent or change.failures:
                _insert(tx, rows, lock_rows)
                change.run(tx)
                continue
            # It waits or is refused, or its row has a column that the batch's insert leaves out.
            if first is None or first.state is not RUNNING or call.is_session:
                _insert(tx, rows, lock_rows)
                change.result = RUN, Stored(admission.record(tx, request, call))
                continue

            paid = budgets.spend(tx, call, request.claims) if request.claims else call
            if isinstance(paid, Transition):
                refused = structs.replace(request, first=paid)
                _insert(tx, rows, lock_rows)
                change.result = RUN, Stored(admission.record(tx, refused, call))
                continue
            operation = apply(paid, first, tx.moment)
            change.result = RUN, Stored(operation)
            sent_at = sent_by = arguments = None
            if first.reason == SENT_AT_ONCE and not has_old_nodes:
                sent_at, sent_by = tx.now, tx.node
            else:
                records.add_history(tx, operation, first, None)
            if len(request.arguments) <= INLINE_SIZE and not has_old_nodes:
                arguments = request.arguments
            else:
                records.add_payload(tx, call.id, "arguments", request.arguments)
            locks = rawjson.encode(call.locks).decode() if call.locks else "[]"
            rows.append((*_own_values(operation), locks, sent_at, sent_by, arguments))
            for lock in call.locks:
                lock_rows.append((lock.name, call.id, is_write))
            if call.key is not None:
                tx.topics[records.key_topic(call.principal, call.key)] = None
            if self._expected.get(call.id):
                as_inserted = f"{operation.version} {call.fencing_token} {call.delivery}"
                if self._expected[call.id] == as_inserted:
                    self._admitted.add(call.id)
        _insert(tx, rows, lock_rows)

    def _finish(self, tx: Tx) -> None:
        """Stores the answers of operations that are as their owners last saw them.

        One that was cancelled, taken over or lost meanwhile has another version or fencing token,
        and one with a call behind it in a lock's queue has someone to wake. Those are passed on.
        """
        contested, has_old_nodes = self._contested, self._has_old_nodes
        rows: list[Row] = []
        holders: list[Row] = []
        others: list[Change] = []
        for change in self.changes[_FINISH]:
            operation_id, _, transition, kind, body, known = change.arguments
            is_plain = self._expected[operation_id] is not None and (
                operation_id not in contested or operation_id in self._admitted
            )
            for lock in known.locks if is_plain else ():
                is_plain = is_plain and lock.name not in contested
            if not is_plain:
                others.append(change)
                continue

            operation = apply(structs.replace(known, answered=True), transition, tx.moment)
            change.result = operation
            answered_at = answered_by = result = None
            if operation.version == 2 and transition == SUCCEEDED and not has_old_nodes:
                answered_at, answered_by = tx.now, tx.node
            else:
                records.add_history(tx, operation, transition, None)
            # A plan goes on from its steps' answers, and a node of format 1 may yet take it over.
            if (
                kind == "result"
                and len(body) <= INLINE_SIZE
                and not (has_old_nodes or known.parent)
            ):
                result = body
            else:
                records.add_payload(tx, operation_id, kind, body)
            rows.append((*_outcome_of(operation), answered_at, answered_by, result))
            tx.topics[operation_id] = None
            if known.locks:
                holders.append((operation_id,))
            if known.key is not None:
                tx.topics[records.key_topic(known.principal, known.key)] = None
        connection = tx.connection
        if rows:
            connection.run_many(connection.batch_sql.finish, rows)
        if holders:
            connection.run_many(connection.batch_sql.leave_queues, holders)
        for change in others:
            change.run(tx)


def _insert(tx: Tx, rows: list[Row], lock_rows: list[Row]) -> None:
    """Writes what has gathered and empties the lists, so that whatever comes next can see it."""
    connection = tx.connection
    if rows:
        connection.run_many(connection.batch_sql.insert, rows)
        rows.clear()
    if lock_rows:
        connection.run_many(connection.batch_sql.join_queues, lock_rows)
        lock_rows.clear()
