"""All that must come before an attempt, in order. Nothing is sent from here."""

from collections.abc import Callable

from onceward.concurrency import Wakeup
from onceward.core.limits import Permit
from onceward.core.operation import Code, Effect, Pause
from onceward.engine import rules
from onceward.engine.call import Abort, Call, Overloaded, Removed
from onceward.engine.onlookers import Onlookers
from onceward.engine.stint import Stint
from onceward.engine.waits import Waits
from onceward.upstream.catalog import Tool
from onceward.upstream.exchange import Unavailable
from onceward.upstream.link import Link


class Turn:
    def __init__(self, stint: Stint, permit: Permit, onlookers: Onlookers, waits: Waits) -> None:
        self.permit = permit
        self.is_in_queues = False
        self._stint, self._onlookers, self._waits = stint, onlookers, waits

    async def take(self, latest: Callable[[], Call], *, is_fresh: bool) -> tuple[Link, Tool | None]:
        """`is_fresh` is false for a further round, which goes on with what was already allowed.

        The settings may change during any wait, and `latest` gives the call as it then stands.
        """
        is_fresh = is_fresh or not self.is_in_queues
        while True:
            settings = latest().backend.settings
            await self._wait(latest())
            ready = await self._check(latest(), is_fresh=is_fresh)
            if latest().backend.settings == settings:
                return ready
            if self._lacks_approval(latest()) and not self.permit.queue():  # It frees its slot.
                raise Overloaded(self.permit)

    def _lacks_approval(self, call: Call) -> bool:
        operation = self._stint.operation
        if operation.attempts and self.is_in_queues:  # It has begun, so it must keep its locks.
            return False
        return not operation.approved and rules.needs_approval(call)

    async def _wait(self, call: Call) -> None:
        operation, waits = self._stint.operation, self._waits
        is_pending = operation.pause is Pause.APPROVAL  # Perhaps by another node's rule.
        if is_pending or self._lacks_approval(call):
            self.is_in_queues = False  # A call that waits for a person holds no lock.
            await waits.for_approval(call)
        if operation.after and not self.is_in_queues:
            await waits.for_predecessors()
        if operation.locks:
            await waits.for_locks(has_joined=self.is_in_queues)
        self.is_in_queues = True
        await self._for_slot(call)

    async def _check(self, call: Call, *, is_fresh: bool) -> tuple[Link, Tool | None]:
        if is_fresh and call.backend.is_removed:
            raise Removed(call.backend)
        link, tool = await self._connect(call)
        rules.vet(call, tool)
        is_write = self._stint.operation.is_write
        if not is_write and call.backend.effect(call.tool, tool) is not Effect.READ:
            raise Abort(Code.SERVER_UNAVAILABLE, "The server no longer lists the tool as a read")
        if is_fresh and call.policy.require:
            await rules.require(call, call.policy.require)
        return link, tool

    async def _for_slot(self, call: Call) -> None:
        permit, wakeup = self.permit, Wakeup()
        permit.on_running = wakeup.wake
        permit.ask_for_slots()
        while not permit.is_running:
            self._onlookers.say(f"Waiting for a free slot on server {call.backend.name}")
            await wakeup.wait()

    async def _connect(self, call: Call) -> tuple[Link, Tool | None]:
        connection = call.connection
        try:
            link = await connection.prepare(call.origin.client)
        except Unavailable as fault:
            raise Abort(Code.SERVER_UNAVAILABLE, str(fault)) from None
        return link, call.listed(connection)
