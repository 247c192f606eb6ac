"""All that must come before an attempt, in order. Nothing is sent from here."""

from onceward.concurrency import Bell
from onceward.core.bounds import Place
from onceward.core.operation import Code, Effect, Pause
from onceward.engine import rules
from onceward.engine.call import Call, Stop
from onceward.engine.onlookers import Onlookers
from onceward.engine.stint import Stint
from onceward.engine.waits import Waits
from onceward.upstream.catalog import Tool
from onceward.upstream.exchange import Unavailable
from onceward.upstream.link import Link


class Turn:
    def __init__(self, stint: Stint, place: Place, onlookers: Onlookers, waits: Waits) -> None:
        self.place = place
        self.is_in_queues = False
        self._stint, self._onlookers, self._waits = stint, onlookers, waits

    async def take(self, call: Call, *, is_fresh: bool) -> tuple[Link, Tool | None]:
        """`is_fresh` is false for a further round, which goes on with what was already allowed."""
        operation, waits = self._stint.operation, self._waits
        is_pending = operation.pause is Pause.APPROVAL  # Perhaps by another node's rule.
        if is_pending or (not operation.approved and rules.needs_approval(call)):
            await waits.for_approval(call)
        if operation.after and not self.is_in_queues:
            await waits.for_predecessors()
        if operation.locks:
            await waits.for_locks(has_joined=self.is_in_queues)
        self.is_in_queues = True
        await self._for_slot(call)
        link, tool = await self._connect(call)
        rules.vet(call, tool)
        if is_fresh and call.policy.require:
            await rules.require(call, call.policy.require)
        return link, tool

    def stand_aside(self) -> None:
        """While it waits for its caller, a call holds neither a slot nor a lock."""
        self.place.leave()
        self.is_in_queues = False

    async def _for_slot(self, call: Call) -> None:
        place, bell = self.place, Bell()
        place.on_running = bell.ring
        place.ask_for_slots()
        while not place.is_running:
            self._onlookers.say(f"Waiting for a free slot on server {call.target.name}")
            await bell.wait()

    async def _connect(self, call: Call) -> tuple[Link, Tool | None]:
        connection = call.connection
        try:
            link = await connection.prepare(call.origin.client)
        except Unavailable as fault:
            raise Stop(Code.SERVER_UNAVAILABLE, str(fault)) from None
        tool = call.listed(connection)
        was_a_read = not self._stint.operation.is_write
        if was_a_read and call.target.effect(call.tool, tool) is not Effect.READ:
            raise Stop(Code.SERVER_UNAVAILABLE, "The server no longer lists the tool as a read")
        return link, tool
