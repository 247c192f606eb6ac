"""A node's hold on one operation: every write to its record goes through here."""

import asyncio
import logging
from collections.abc import Callable
from typing import TypeVarTuple

from onceward.core.operation import Code, Operation, State, Transition, apply
from onceward.engine.call import Abort
from onceward.ledger import Ledger, LedgerError
from onceward.ledger.database import T, Tx
from onceward.ledger.operations import losses, records, transitions

Args = TypeVarTuple("Args")

log = logging.getLogger(__name__)


class Disowned(Abort):
    """Someone else has ended the operation, or taken it over."""

    def __init__(self) -> None:
        super().__init__(Code.CANCELLED, "It was ended elsewhere")


class Stint:
    def __init__(
        self, ledger: Ledger, operation: Operation, deadline_at: float, *, write_behind: bool
    ) -> None:
        self.ledger, self.operation = ledger, operation
        self.id, self.run = operation.id, operation.fencing_token or ""
        # Both are by the monotonic clock.
        self.deadline_at, self._recorded_at = deadline_at, ledger.world.monotonic()
        # Nothing depends on the record of a read without a key or a lock, so nothing waits for it.
        self.write_behind = write_behind

    async def advance(self, change: Transition) -> None:
        """Raises Stop if the change is not stored, or the operation is no longer ours."""
        step = self.id, self.run, change, self.operation
        if self.write_behind:
            self.ledger.defer(transitions.advance, self.id, self.run, change)
            self.operation = apply(self.operation, change, self.ledger.now())
        elif change.state is State.RUNNING and self.operation.is_write:
            await self.keep(self.ledger.commit(transitions.advance, *step, durable=True))
            self._recorded_at = self.ledger.world.monotonic()
        else:
            await self.keep(self.ledger.commit(transitions.advance, *step))

    def check_lease(self) -> None:
        """Raises Stop if a write may have been taken over since its attempt was recorded."""
        if self.operation.is_write and not self.ledger.database.has_held(self._recorded_at):
            raise Abort(Code.LEDGER_UNAVAILABLE, "The lease of its node lapsed before it was sent")

    async def keep(self, stored: asyncio.Future[Operation | None]) -> None:
        known = self.operation
        try:
            self._accept(known, await stored)
        except LedgerError as fault:
            raise Abort(Code.LEDGER_UNAVAILABLE, str(fault)) from None

    async def read(self, query: Callable[[Tx, *Args], T], *arguments: *Args) -> T:
        try:
            return await self.ledger.read(query, *arguments)
        except LedgerError as fault:
            raise Abort(Code.LEDGER_UNAVAILABLE, str(fault)) from None

    async def refresh(self) -> None:
        """Learns what others did to the operation. Raises Stop if they ended or cancelled it."""
        known = self.operation
        stored = await self.read(records.get, self.id)
        # At once, so that a retry finds it. One that is still unsent is given up instead.
        if known.is_write and known.state is State.RUNNING and losses.is_lost(known, stored):
            stored = await self.put_back(known)
        self._accept(known, stored)

    async def put_back(self, known: Operation) -> Operation | None:
        """For a write whose record the ledger has lost."""
        log.error(
            "The ledger has lost the record of operation %s (%s on %s), or its latest part, as a "
            "failover or a restore can. This node is putting it back. Other records of that time "
            "may be lost for good, and a retry of such a write would run it again",
            *(self.id, known.tool, known.server),
        )
        stored = await self.ledger.commit_with_retry(losses.put_back, known, durable=True)
        if stored and stored.key != known.key:
            log.error(
                "Operation %s may have run twice: another call took its key while its record was "
                "lost. It is now on record without a key",
                self.id,
            )
        return stored

    def _accept(self, known: Operation, stored: Operation | None) -> None:
        if stored is None or losses.is_lost(known, stored):
            raise Abort(Code.LEDGER_UNAVAILABLE, "The ledger has lost its record")
        if not stored.is_owned_by(self.run):
            raise Disowned
        if stored.version >= self.operation.version:
            self.operation = stored
        if stored.stopped_by:
            raise Abort(Code.CANCELLED, f"Cancelled by {stored.stopped_by}")
