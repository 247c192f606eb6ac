"""What waiting operations ask of their callers, and the callers' responses."""

from msgspec import Raw

from onceward.core.operation import Operation, Pause, Question, State, Transition
from onceward.ledger.database import Row, Tx
from onceward.ledger.operations import records, transitions
from onceward.protocol.rawjson import Fields, encode, members

_COLUMNS = "operation, round, token, pause, body, responses, is_open"


def _question(row: Row) -> Question:
    operation, number, token, pause, body, responses, is_open = row
    return Question(operation, number, token, Pause(pause), body, responses, bool(is_open))


def ask(
    tx: Tx,
    operation_id: str,
    fencing_token: str,
    transition: Transition,
    token: str,
    body: bytes,
    state: str | None,
) -> Operation | None:
    """Makes the operation wait. `state` is a digest of the server's own requestState."""
    operation = transitions.advance(tx, operation_id, fencing_token, transition)
    if operation and operation.is_owned_by(fencing_token):
        tx.run("UPDATE questions SET is_open = FALSE WHERE operation = ?1", operation_id)
        tx.run(
            """INSERT INTO questions
               SELECT ?1, count(*) + 1, ?2, ?3, ?4, ?5, ?6, ?7, TRUE
               FROM questions WHERE operation = ?1""",
            *(operation_id, token, operation.dedup_key, state, transition.pause, body, b"{}"),
        )
        tx.signal(operation_id)
    return operation


def latest(tx: Tx, operation_id: str) -> Question | None:
    sql = f"SELECT {_COLUMNS} FROM questions WHERE operation = ?1 ORDER BY round DESC LIMIT 1"
    row = tx.row(sql, operation_id)
    return _question(row) if row else None


def by_token(tx: Tx, token: str) -> Question | None:
    row = tx.row(f"SELECT {_COLUMNS} FROM questions WHERE token = ?1", token)
    return _question(row) if row else None


def by_server_state(
    tx: Tx, dedup_key: str, key: str | None, state: str | None
) -> tuple[Question | None, bool]:
    """The round that a call continues, and whether such a call waits in any round at all."""
    rows = tx.rows(
        f"""SELECT {_COLUMNS}, server_state FROM questions WHERE likeness = ?1 AND pause = 'round'
            AND EXISTS (SELECT 1 FROM operations WHERE id = questions.operation
                        AND state IN ('queued', 'waiting', 'running') AND (key = ?2 OR ?2 IS NULL))
            ORDER BY is_open DESC, operation DESC""",
        dedup_key,
        key,
    )
    matches = (_question(row[:-1]) for row in rows if row[-1] == state)
    return next(matches, None), any(row[-2] for row in rows)


def respond(tx: Tx, token: str, responses: Fields, complete: bool) -> None:
    """Adds responses to an open question. Unless `complete`, it stays open until all have come."""
    question = by_token(tx, token)
    operation = records.get(tx, question.operation) if question and question.is_open else None
    if question is None or operation is None or operation.state is not State.WAITING:
        return
    asked = members(members(Raw(question.body)).get("inputRequests"))
    if not complete:
        responses = {key: response for key, response in responses.items() if key in asked}
    responses = responses | members(Raw(question.responses))
    is_open = not complete and not asked.keys() <= responses.keys()
    sql = "UPDATE questions SET responses = ?2, is_open = ?3 WHERE token = ?1"
    tx.run(sql, token, encode(responses), is_open)
    tx.signal(operation.id)
    tx.signal(records.run_topic(operation.id))
