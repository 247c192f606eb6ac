"""Reads and writes the rows that make up one operation."""

import zlib
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Raw, Struct, structs

from onceward.core.needs import Need
from onceward.core.operation import HOLDS, Code, Lock, Operation, State, Transition
from onceward.ledger import alerts
from onceward.ledger.database import Row, Tx
from onceward.ledger.operations import public
from onceward.protocol import rawjson
from onceward.protocol.jsonrpc import Answer

RUN_TOPIC = "run:"
# Kinds of payload that are not the server's word on the outcome. `Transition` describes them.
KEPT_ERROR, RECOVERED_RESULT = "kept error", "recovered result"
PART = 1 << 20  # A database copies a value twice as it stores it, so large ones go in parts.

_NEWER_CODES = frozenset({*HOLDS, Code.BUDGET_EXCEEDED})
_FIELDS = Operation.__struct_fields__
# These columns keep their first names, because nodes of an earlier release may share the ledger.
_COLUMN_OF = {
    "server_fingerprint": "setup",
    "dedup_key": "likeness",
    "fencing_token": "run",
    "delivery_node": "courier",
}
COLUMN_NAMES = tuple(_COLUMN_OF.get(field, field) for field in _FIELDS)
COLUMNS = ", ".join(COLUMN_NAMES)
# What follows FROM in a query for the nodes that know only format 1. They look for payloads and
# history only in the tables of those names.
OLD_NODES = "node_formats WHERE format = 1"

_LOCKS, _KEYS = msgspec.json.Decoder(tuple[Lock, ...]), msgspec.json.Decoder(tuple[str, ...])
_LISTS = _FIELDS.index("locks"), _FIELDS.index("after")
# The fields come in three groups: fixed, given anew when a key comes again, and changing.
_DESCRIBED, _CHANGING = _FIELDS.index("effect"), _FIELDS.index("deadline_at")


def _update_of(names: Sequence[str]) -> str:
    settings = ", ".join(f"{name} = ?{number}" for number, name in enumerate(names, 2))
    return f"UPDATE operations SET {settings} WHERE id = ?1"


_SELECT = f"SELECT {COLUMNS} FROM operations WHERE"
_PLACES = ", ".join(f"?{number}" for number, _ in enumerate(_FIELDS, 1))
_INSERT = f"INSERT INTO operations ({COLUMNS}) VALUES ({_PLACES})"
_REDESCRIBE = _update_of(["likeness", "source", *COLUMN_NAMES[_DESCRIBED:_CHANGING]])
_UPDATE = _update_of(COLUMN_NAMES[_CHANGING:])


class Stored(Struct, frozen=True, gc=False):
    """An operation with its answer, if it has one that was not dropped for space."""

    operation: Operation
    answer: Answer | None = None


def run_topic(operation_id: str) -> str:
    """Signalled when the operation's owner has something to do. Waiters listen to its bare id."""
    return RUN_TOPIC + operation_id


def key_topic(principal: str, key: str) -> str:
    return f"key:{zlib.crc32(f'{principal} {key}'.encode()):x}"


def to_row(operation: Operation) -> list[Any]:
    row = list(structs.astuple(operation))
    for index in _LISTS:
        row[index] = rawjson.encode(row[index]).decode() if row[index] else "[]"
    return row


def from_row(row: Row) -> Operation:
    fields = dict(zip(_FIELDS, row, strict=True))
    fields["locks"] = _LOCKS.decode(fields["locks"])
    fields["after"] = _KEYS.decode(fields["after"])
    return msgspec.convert(fields, Operation, strict=False)


def select(tx: Tx, condition: str, *parameters: Any) -> list[Operation]:
    return [from_row(row) for row in tx.rows(f"{_SELECT} {condition}", *parameters)]


def get(tx: Tx, operation_id: str) -> Operation | None:
    return next(iter(select(tx, "id = ?1", operation_id)), None)


def by_key(tx: Tx, principal: str, key: str) -> Operation | None:
    return next(iter(select(tx, "principal = ?1 AND key = ?2", principal, key)), None)


def undelivered(tx: Tx, dedup_key: str) -> list[Operation]:
    return select(tx, "likeness = ?1 AND delivery != 'done' ORDER BY position", dedup_key)


def in_conversation(tx: Tx, conversation: str, principal: str, tool: str) -> list[Operation]:
    """A conversation's writes with one tool."""
    condition = "conversation = ?1 AND principal || '' = ?2 AND tool = ?3 AND effect != 'read'"
    return select(tx, f"{condition} ORDER BY position", conversation, principal, tool)


def has_old_nodes(tx: Tx) -> bool:
    return tx.row(f"SELECT 1 FROM {OLD_NODES}") is not None


def _readable_by_all(tx: Tx, operation: Operation) -> Operation:
    """A node of format 1 cannot read a row with a code that it does not know.

    It also takes an ending with neither a code nor an answer for a success.
    """
    if operation.state is State.FAILED and not operation.answered and has_old_nodes(tx):
        return structs.replace(operation, code=Code.OUTCOME_UNKNOWN)
    if operation.code in _NEWER_CODES and has_old_nodes(tx):
        return structs.replace(operation, code=Code.PRECONDITION_FAILED)
    return operation


def insert(tx: Tx, operation: Operation) -> None:
    tx.run(_INSERT, *to_row(_readable_by_all(tx, operation)))


def redescribe(tx: Tx, operation: Operation) -> None:
    described = to_row(operation)[_DESCRIBED:_CHANGING]
    tx.run(_REDESCRIBE, operation.id, operation.dedup_key, operation.source, *described)


def forget_arguments(tx: Tx, operation: Operation) -> None:
    """For a counted key that has come again with other arguments, which are stored next."""
    sql = "UPDATE operations SET digest = ?2, redacted = ?3, inline_arguments = NULL WHERE id = ?1"
    tx.run(sql, operation.id, operation.digest, operation.redacted)
    tx.run("DELETE FROM payloads WHERE operation = ?1 AND kind = 'arguments'", operation.id)


def update(tx: Tx, operation: Operation) -> None:
    tx.run(_UPDATE, operation.id, *structs.astuple(_readable_by_all(tx, operation))[_CHANGING:])
    tx.signal(operation.id)


def add_history(
    tx: Tx,
    operation: Operation,
    transition: Transition,
    actor: str | None,
    *,
    conflict: bool = False,
) -> None:
    tx.run(
        "INSERT INTO history VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9)",
        operation.id,
        operation.version,
        tx.now,
        operation.state,
        actor or f"node {tx.node}",
        transition.reason,
        operation.attempts if transition.process is not None else None,
        transition.attempt,
        conflict,
    )
    if conflict:
        data = public.of_operation(operation) | {"detail": transition.reason}
        alerts.add(tx, Need.CONFLICT, operation.id, data)
    if operation.key is not None:
        tx.signal(key_topic(operation.principal, operation.key))


def add_payload(tx: Tx, operation_id: str, kind: str, body: bytes) -> None:
    """Stores it in the table `payloads`. One of the same kind that is already there is kept."""
    exists = "SELECT 1 FROM payloads WHERE operation = ?1 AND kind = ?2"
    if len(body) > PART and tx.row(exists, operation_id, kind):
        return
    for part, start in enumerate(range(0, len(body), PART)):
        tx.run(
            """INSERT INTO payloads (operation, kind, part, body) VALUES (?1, ?2, ?3, ?4)
               ON CONFLICT DO NOTHING""",
            *(operation_id, kind, part, body[start : start + PART]),
        )


def replace_payload(tx: Tx, operation_id: str, kind: str, body: bytes) -> None:
    tx.run("DELETE FROM payloads WHERE operation = ?1 AND kind = ?2", operation_id, kind)
    add_payload(tx, operation_id, kind, body)


def payload(tx: Tx, operation_id: str, kind: str) -> Raw | None:
    """Its parts are sorted here, since the database would copy each one to do so."""
    sql = "SELECT part, body FROM all_payloads WHERE operation = ?1 AND kind = ?2"
    parts = sorted(tx.rows(sql, operation_id, kind))
    return Raw(b"".join(body for _, body in parts)) if parts else None


def with_answer(tx: Tx, operation: Operation) -> Stored:
    recovered = [RECOVERED_RESULT] if operation.state is State.SUCCEEDED else []
    for kind in ["result", "error"] if operation.answered else recovered:
        if (body := payload(tx, operation.id, kind)) is not None:
            return Stored(operation, Answer(rawjson.members(body), kind == "error"))
    return Stored(operation)


def load(tx: Tx, operation_id: str) -> Stored | None:
    operation = get(tx, operation_id)
    return with_answer(tx, operation) if operation else None


def delete(tx: Tx, operation_id: str) -> None:
    for table in ("history", "payloads", "questions", "notices"):
        tx.run(f"DELETE FROM {table} WHERE operation = ?1", operation_id)
    tx.run("DELETE FROM operations WHERE id = ?1", operation_id)
