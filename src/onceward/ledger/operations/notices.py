"""Records who has been told what became of a write, and whether that reached them."""

import msgspec
from msgspec import structs

from onceward.core.holds import Notice
from onceward.core.operation import Operation, State
from onceward.ledger.database import Tx

_FIELDS = Notice.__struct_fields__
_SELECT = f"SELECT {', '.join(_FIELDS)} FROM notices WHERE operation = ?1"
_INSERT = f"""INSERT INTO notices ({", ".join(_FIELDS)})
              VALUES ({", ".join(f"?{n}" for n, _ in enumerate(_FIELDS, 1))})
              ON CONFLICT (operation, listener, carrier, was_unknown) DO UPDATE
              SET node = excluded.node, clock = excluded.clock, uptime = excluded.uptime,
                  delivery = excluded.delivery
              WHERE notices.delivery != 'done'"""
# A hold has one listener. An unknown write's own answer may go to many.
_CARRIED = "carrier = ?1 AND (held IS NOT NULL OR listener = ?2)"


def about(tx: Tx, operation_id: str) -> list[Notice]:
    rows = [dict(zip(_FIELDS, row, strict=True)) for row in tx.rows(_SELECT, operation_id)]
    return msgspec.convert(rows, list[Notice], strict=False)


def add(tx: Tx, write: Operation, listener: str, hold: Operation | None = None) -> None:
    """A notice that is about to go out: in the answer to a held call, or in the write's own."""
    carrier, held = (hold.id, hold.dedup_key) if hold else (write.id, None)
    was_unknown, now = write.state is State.UNKNOWN, tx.moment
    notice = Notice(write.id, listener, carrier, was_unknown, held, tx.node, now.clock, now.uptime)
    tx.run(_INSERT, *structs.astuple(notice))


def add_own(tx: Tx, write: Operation, listener: str) -> None:
    """A write's answer can be for one that the ledger has not stored, or has lost."""
    if tx.row("SELECT 1 FROM operations WHERE id = ?1", write.id):
        add(tx, write, listener)


def delivered(tx: Tx, carrier: str, listener: str, ready_at: float) -> None:
    """`ready_at` is from before the answer was written out, since the next call can be quicker
    than the report that it was."""
    sql = f"""UPDATE notices SET delivery = 'done', node = ?3, clock = ?4, uptime = ?5
              WHERE {_CARRIED} AND delivery != 'done'"""
    tx.run(sql, carrier, listener, tx.node, tx.moment.clock, ready_at)


def missed(tx: Tx, carrier: str, listener: str) -> None:
    sql = f"UPDATE notices SET delivery = 'missed' WHERE {_CARRIED} AND delivery = 'awaited'"
    tx.run(sql, carrier, listener)


def forget(tx: Tx, carrier: str, was_hold: bool) -> None:
    """The answer was written out, but its caller had already timed out.

    A key that was held and then ran is one operation. Losing its result does not unsay its hold.
    """
    but_for_holds = "" if was_hold else "AND held IS NULL"
    tx.run(f"DELETE FROM notices WHERE carrier = ?1 {but_for_holds}", carrier)


def use(tx: Tx, carrier: str) -> None:
    tx.run("UPDATE notices SET is_used = TRUE WHERE carrier = ?1", carrier)
