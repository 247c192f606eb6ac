"""Delivers stored events to a node's hooks: in order, at least once, and off every call's path."""

import asyncio
import collections
import contextlib
import hashlib
import logging
import math
from collections.abc import Callable, Sequence

from onceward.concurrency import Background, Wakeup
from onceward.config.settings import Hook
from onceward.core.needs import Need
from onceward.ledger import Ledger, LedgerError, alerts
from onceward.ledger.alerts import Event
from onceward.ledger.database import Tx
from onceward.ledger.reports import fields, reports
from onceward.notify import messages, sending
from onceward.notify.messages import Message
from onceward.protocol.rawjson import Fields, encode

log = logging.getLogger(__name__)

FLOOD = 10  # More events than this at once become one summary.
MOST_IN_SUMMARY = 200
MOST_A_MINUTE = 30  # Past this many messages, events are left to gather for a summary.
MOST_PAYLOAD = 64_000  # Bytes. An event that a receiver refuses would hold up all later ones.
GATHER_FOR = 10.0
ORPHANED_AFTER = 5.0  # A run that another node picks up sooner has needed nobody.
LONGEST_PAUSE = 300.0
LOOK_EVERY = 5.0  # For the end of a dead node's lease, which sends no signal.
REGISTER_EVERY = 3600.0
FINISH_WITHIN = 3.0


class Notifier:
    def __init__(self, ledger: Ledger, console: Callable[[], str | None]) -> None:
        self._ledger, self._console, self._tasks = ledger, console, Background()
        self._running: dict[Hook, asyncio.Task[None]] = {}

    def configure(self, hooks: Sequence[Hook]) -> None:
        for hook in self._running.keys() - set(hooks):
            self._running.pop(hook).cancel()
        for hook in (each for each in hooks if each not in self._running):
            self._running[hook] = self._tasks.start(self._serve(hook))

    async def aclose(self) -> None:
        """A command that ends at once still tells what it has caused, if that is quick."""
        with contextlib.suppress(TimeoutError, LedgerError):
            async with asyncio.timeout(FINISH_WITHIN):
                ids = list(map(self._id_of, self._running))
                # Through `commit`, so that it sees the changes that are queued.
                while 0 in await self._ledger.commit(
                    lambda tx: [alerts.due_in(tx, it) for it in ids]
                ):
                    await asyncio.sleep(0.02)
        await self._tasks.cancel()

    def _id_of(self, hook: Hook) -> str:
        named = encode([hook.url, hook.command, hook.on, hook.format])
        return hashlib.blake2b(named, key=self._ledger.database.secret, digest_size=16).hexdigest()

    async def _serve(self, hook: Hook) -> None:
        ledger, hook_id, wakeup = self._ledger, self._id_of(hook), Wakeup()
        now, registered_at = ledger.world.monotonic, -math.inf
        sent_at: collections.deque[float] = collections.deque(maxlen=MOST_A_MINUTE)
        with ledger.signals.listening([alerts.TOPIC], wakeup.wake):
            while True:
                wait = None
                with contextlib.suppress(LedgerError):
                    if now() - registered_at > REGISTER_EVERY:
                        await ledger.commit(alerts.register, hook_id, hook.label, hook.on)
                        registered_at = now()
                    if (wait := await ledger.read(alerts.due_in, hook_id)) == 0:
                        is_busy = len(sent_at) == MOST_A_MINUTE and now() - sent_at[0] < 60
                        await asyncio.sleep(GATHER_FOR if is_busy else 0)
                        await self._deliver(hook, hook_id, is_busy=is_busy)
                        sent_at.append(now())
                        continue
                await wakeup.wait(min(wait or LOOK_EVERY, LOOK_EVERY))

    async def _deliver(self, hook: Hook, hook_id: str, *, is_busy: bool) -> None:
        ledger = self._ledger
        if (claimed := await ledger.commit(alerts.claim, hook_id, MOST_IN_SUMMARY)) is None:
            return None
        stored, events = claimed
        is_flood = stored.dropped or len(events) > (1 if is_busy else FLOOD)
        events = events if is_flood else events[:1]
        if not is_flood and events[0].type == Need.PLAN_ORPHANED:
            wait = min(events[0].at + ORPHANED_AFTER - ledger.world.now(), ORPHANED_AFTER)
            if wait > 0:
                return await ledger.commit(alerts.failed, stored, "", wait)
        message = await ledger.read(_message, hook, events, stored.dropped, bool(is_flood))
        try:
            if message:
                await sending.send(hook, message, self._console(), ledger.world.now())
        except sending.NotDelivered as fault:
            if not stored.failures:
                log.warning("Cannot notify %s: %s. Its events are kept", hook.label, fault)
            pause = ledger.world.jitter(min(2.0 ** min(stored.failures, 20), LONGEST_PAUSE))
            return await ledger.commit(alerts.failed, stored, str(fault), pause)
        position = events[-1].position if events else stored.cursor
        return await ledger.commit_with_retry(alerts.delivered, stored, position, stored.dropped)


def _message(
    tx: Tx, hook: Hook, events: list[Event], dropped: int, is_flood: bool
) -> Message | None:
    events = [each for each in events if not _was_picked_up(tx, each)]
    if is_flood:
        return messages.of_flood(events, dropped, tx.now) if events or dropped else None
    return messages.of_event(events[0], _payloads(tx, hook, events[0])) if events else None


def _was_picked_up(tx: Tx, event: Event) -> bool:
    sql = """SELECT 1 FROM plan_runs WHERE id = ?1 AND owner IS NULL
             AND state IN ('running', 'undoing')"""
    return event.type == Need.PLAN_ORPHANED and not tx.row(sql, event.subject)


def _payloads(tx: Tx, hook: Hook, event: Event) -> Fields:
    is_wanted = hook.payloads and Need(event.type).subject == "operation"
    report = reports.report(tx, event.subject) if is_wanted else None
    payloads = fields.payloads_of(report) if report else {}
    return payloads if len(encode(payloads)) <= MOST_PAYLOAD else {"payloads_too_large": True}
