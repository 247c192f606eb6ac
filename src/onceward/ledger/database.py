"""What the ledger needs from a database."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

from onceward.core.operation import Moment

T = TypeVar("T")
Row = tuple[Any, ...]


class LedgerError(Exception):
    """The ledger cannot be used just now. The text names the cause, on one line."""


class NoLedger(LedgerError):
    def __init__(self, place: object) -> None:
        super().__init__(f"There is no ledger at {place}")


class Unstored(LedgerError):
    """A write failed before its commit was asked for. After any other error it may be stored."""


class Busy(Unstored):
    """Another process holds the write lock."""


class BatchSql(NamedTuple):
    """One database's statements for operations/batch.py. They are for `run_many`."""

    each_member: str  # The function that makes a row of each member of a JSON object.
    insert: str
    finish: str
    deliver: str
    join_queues: str
    leave_queues: str
    as_json: Callable[[Any], str]  # Encodes the parameter of `each_member`.


class Connection(Protocol):
    """Runs SQL that both databases understand, with parameters written ?1, ?2 and so on."""

    batch_sql: BatchSql

    def was_evicted(self) -> bool:
        """Whether other nodes have taken this one for dead, and forgotten it.

        On PostgreSQL this waits for the write lock. Only queries may come before it.
        """

    def run(self, sql: str, *parameters: Any) -> None:
        """The statement may be sent later, and so may fail later."""

    def run_many(self, sql: str, rows: Sequence[Row]) -> None:
        """Runs a statement of `batch_sql` for all these rows, in their order."""

    def rows(self, sql: str, *parameters: Any) -> Sequence[Row]: ...

    def is_alive(self, node: str) -> bool: ...

    def is_present(self, node: str) -> bool:
        """A guess that notices a death sooner than a lease does. It gives no right to take over."""

    def evict(self, node: str) -> bool:
        """False if the node lives after all. Otherwise it can send nothing more that it owns."""


class Tx:
    """One transaction, as a query or a change sees it."""

    def __init__(self, connection: Connection, node: str, moment: Moment) -> None:
        self.connection, self.run, self.rows = connection, connection.run, connection.rows
        self.is_alive, self.is_present = connection.is_alive, connection.is_present
        self.evict = connection.evict
        self.node, self.moment, self.now = node, moment, moment.wall
        self.topics: dict[str, None] = {}
        self.unwritten: dict[
            str, partial[None]
        ] = {}  # Writes that come last, once for all changes.
        # Of the change that is running. Its number is the same in each try, if it has one.
        self.change_number: int | None = None
        self.is_retry = False  # An earlier try may have been stored, although it reported an error.

    def row(self, sql: str, *parameters: Any) -> Row | None:
        rows = self.rows(sql, *parameters)
        return rows[0] if rows else None

    def column(self, sql: str, *parameters: Any) -> list[Any]:
        return [row[0] for row in self.rows(sql, *parameters)]

    def signal(self, topic: str) -> None:
        """Once this is committed, wakes whoever listens to `topic`, on any node."""
        self.topics[topic] = None


class Database(Protocol):
    secret: bytes  # Keys the digests, so that a digest alone does not give its text away.
    death_is_certain: bool  # False where a node that seems dead may only be frozen or cut off.
    lease_time: float  # How long until a silent node is taken over. Set it before `hold`.
    on_notification: Callable[[], None]

    @property
    def notifies(self) -> bool:
        """Whether `on_notification` is called when another node has signalled."""

    async def write(self, work: Callable[[Connection], T], *, sync: bool) -> T:
        """Runs `work` while no other node writes, and commits. Raises Busy rather than wait."""

    async def read(self, work: Callable[[Connection], T]) -> T:
        """Runs `work` on one snapshot."""

    async def size(self) -> int: ...

    async def scrub(self) -> bool:
        """Removes what was deleted from the database's files. False if it has no means to."""

    def clock(self) -> tuple[str, float]:
        """The name of the steady clock that all nodes share, and its reading."""

    def hold(self, node: str) -> None:
        """Shows other nodes that `node` lives, until it closes or dies."""

    def has_held(self, since: float) -> bool:
        """Whether nobody can have taken over what this node owned at that monotonic time."""

    async def close(self) -> None: ...
