"""The one way to a tool."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator

from msgspec import structs

from onceward.concurrency import Background
from onceward.config import ServerSettings, Settings
from onceward.core.operation import Code, Delivery, Operation, State
from onceward.core.repeats import Verdict
from onceward.engine import rounds
from onceward.engine.admission import Admissions, Unrecorded
from onceward.engine.call import Abort, Call, Outcome, Overdue
from onceward.engine.following import Following, outcome_of
from onceward.engine.housekeeping import Housekeeping
from onceward.engine.observer import Observer
from onceward.engine.on_behalf import RecoveryOnBehalf
from onceward.engine.predecessors import as_first_made
from onceward.engine.roster import ServerRegistry
from onceward.engine.runs import Runs
from onceward.engine.turnstile import Ticket
from onceward.engine.watch import Waiter
from onceward.ledger import Ledger, LedgerError, nodes
from onceward.ledger.ledger import LINGER
from onceward.ledger.operations import transitions
from onceward.ledger.operations.tally import Tally
from onceward.protocol import headers
from onceward.protocol.rawjson import encode
from onceward.upstream.exchange import Unavailable
from onceward.upstream.handshake import Dialer

# An operation that ended like this did so for its first caller's reasons, not a later one's.
_WORTH_ANOTHER_TRY = (
    Code.CANCELLED,
    Code.DEADLINE_EXCEEDED,
    Code.SERVER_UNAVAILABLE,
    Code.LEDGER_UNAVAILABLE,
    Code.OVERLOADED,
)


class Engine:
    def __init__(
        self,
        settings: Settings,
        ledger: Ledger,
        role: str,
        dialer: Callable[[ServerSettings, int], Dialer] = Dialer,
    ) -> None:
        self.settings, self.ledger, self._role = settings, ledger, role
        self._dialer = dialer
        self._registry = ServerRegistry(ledger.database.secret, self._report_health)
        self.backends = self._registry.backends
        self._put_servers()
        self._helpers, self._chores = Background(), Background()
        self._runs = Runs(self._helpers)
        self._admissions = Admissions(settings, ledger, self._runs, self._helpers)
        self._recovery = RecoveryOnBehalf(ledger, self.backends, self._runs, self._helpers)
        self._housekeeping = Housekeeping(
            settings, ledger, self.backends, self._runs, self._recovery
        )
        self._waiters: dict[Waiter, None] = {}
        self.observers: list[Observer] = []  # Added before the first call.
        self._repeats = Tally(ledger)

    def put_server(self, settings: ServerSettings, dialer: Dialer) -> None:
        self._registry.put(settings, dialer)

    def _put_servers(self) -> None:
        self._registry.set_caller_rate(self.settings.caller_rate)
        for server in self.settings.servers:
            self.put_server(server, self._dialer(server, self.settings.max_message))

    @contextlib.contextmanager
    def reconfiguring(self, settings: Settings) -> Iterator[None]:
        """Goes on under other settings. The block puts the server of the plans, if there is one."""
        self.settings = self._admissions.settings = self._housekeeping.settings = settings
        kept = [*settings.servers, *([settings.plans.server] if settings.plans else [])]
        for name in self.backends.keys() - {server.name for server in kept}:
            self._registry.remove(name)
        self._put_servers()
        yield
        self._report_health()
        self._runs.reconsider(self._registry.successor)
        self._chores.start(self._reconsider_latecomers())

    async def _reconsider_latecomers(self) -> None:
        """A call that was being recorded at that moment had no run yet."""
        with contextlib.suppress(LedgerError):
            await self.ledger.commit(lambda _: None, durable=True)
        await asyncio.sleep(LINGER)
        self._runs.reconsider(self._registry.successor)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator["Engine"]:
        """Joins the ledger as a node, and leaves nothing behind afterwards."""
        ledger = self.ledger
        ledger.database.hold(ledger.node)
        await ledger.signals.start()
        ledger.enrol(nodes.register, self._role, self._describe_health())
        self._chores.start(self._housekeeping.watch_nodes())
        try:
            yield self
        finally:
            await self.drain()
            await self._registry.close()
            await self._helpers.finish(0.2)  # Late answers.
            await self._runs.close()
            await self._helpers.cancel()
            self._repeats.store()
            ledger.defer(nodes.take_over, ledger.node, "The gateway stopped")

    @property
    def is_draining(self) -> bool:
        return self._runs.is_draining

    def under_way(self) -> list[Operation]:
        return [run.stint.operation for run in self._runs.by_id.values()]

    def keep_house(self) -> None:
        """For a node that stays: it also picks up others' work, and keeps the ledger small."""
        self._chores.start(self._housekeeping.recover())
        self._chores.start(self._housekeeping.tidy())

    async def drain(self) -> None:
        """Takes no new work and ends all runs. Every caller still waiting is then answered."""
        await self._chores.cancel()
        await self._runs.drain(self.settings.stop_within)
        for waiter in self._waiters:
            waiter.hurry()

    def _report_health(self) -> None:
        self.ledger.defer(nodes.report, self._describe_health())

    def _describe_health(self) -> str:
        return encode(self._registry.health).decode()

    async def call(
        self, call: Call, waiter: Waiter, ticket: Ticket | None = None
    ) -> Outcome | None:
        """Runs a tool, or finds the operation that already did. None if the caller left."""
        deadline = min(call.policy.deadline, call.deadline or call.policy.deadline)
        waiter.deadline_at = waiter.arrived_at + deadline
        for observer in self.observers:
            call = observer.begin(call, waiter)
        self._waiters[waiter] = None
        outcome = None
        try:
            refusal = None
            if not call.connection.is_ready_for(call.origin.client):
                refusal = await self._prepare(call, waiter)
            if call.headers is not None and (tool := call.listed(call.connection)):
                headers.check_mirrors(call.headers, call.params, tool.mirrors or {})
            if call.backend.predecessors:
                call, refusal = await self._look_back(call, waiter, refusal)
            if rounds.is_further(call.params):
                link = call.connection.link
                is_new = link is None or link.is_new
                async with waiter.in_time():
                    found = await rounds.find(self.ledger, call, server_is_new=is_new)
                if found:
                    if ticket:
                        ticket.pass_through()
                    outcome = await self._continue(call, waiter, found[0].token, found[1])
                    return outcome
                call = call if is_new else rounds.first_round(call)
            outcome = await self._admit(call, waiter, ticket, refusal)
        except Unrecorded as unrecorded:
            outcome = unrecorded.outcome
        finally:
            del self._waiters[waiter]
            for observer in self.observers:
                observer.end(call, waiter, outcome)
        return outcome

    async def _prepare(self, call: Call, waiter: Waiter) -> Abort | None:
        """Waits for the server, whose hints tell a read from a write."""

        async def prepare() -> Abort | None:
            try:
                await call.connection.prepare(call.origin.client)
            except Unavailable as fault:
                return Abort(Code.SERVER_UNAVAILABLE, str(fault))
            return None

        if self._runs.is_draining:
            return None
        preparing = self._helpers.start(prepare())
        return preparing.result() if await waiter.until(preparing, waiter.admit_by) else None

    async def _look_back(
        self, call: Call, waiter: Waiter, refusal: Abort | None
    ) -> tuple[Call, Abort | None]:
        async def look() -> tuple[Call, Abort | None]:
            try:
                return await as_first_made(call, self.ledger, self.settings.repeat_window), refusal
            except LedgerError as fault:
                return call, Abort(Code.LEDGER_UNAVAILABLE, str(fault))

        looking = self._helpers.start(look())
        if await waiter.until(looking):
            return looking.result()
        looking.cancel()
        return call, Overdue()

    async def _admit(
        self, call: Call, waiter: Waiter, ticket: Ticket | None, refusal: Abort | None
    ) -> Outcome | None:
        while admitted := await self._admissions.admit(call, waiter, ticket, refusal):
            verdict, stored = admitted
            operation = stored.operation
            if verdict is Verdict.KEY_REUSED:
                detail = "That key belongs to a call with another tool or other arguments"
                return Outcome(operation, code=Code.KEY_REUSED, detail=detail, replayed=True)
            if verdict is Verdict.REPLAY:
                self._count_repeat(operation, operation)
            if verdict is Verdict.REPLAY or operation.state is State.ABORTED:
                waiter.follows(operation.id)
                if operation.delivery is not Delivery.DONE:
                    waiter.owe()
                return outcome_of(stored, replayed=verdict is Verdict.REPLAY)
            if verdict is Verdict.RUN:
                return await self._follow(operation, waiter, call, replayed=False)
            if verdict is Verdict.AWAIT_DELIVERY:
                await asyncio.sleep(2 * LINGER)  # Which it was is about to be committed.
                continue
            outcome = await self._join(operation, waiter, call)
            if outcome is None or not _is_worth_another_try(outcome, call):
                self._count_repeat(operation, outcome.operation if outcome else operation)
                return outcome
        return None

    def _count_repeat(self, as_found: Operation, as_left: Operation) -> None:
        """Unless it led to a fresh attempt, and so was not prevented."""
        if as_found.is_write and as_left.attempts <= max(as_found.attempts, 1):
            self._repeats.add(as_found.id)

    async def _continue(
        self, call: Call, waiter: Waiter, token: str, operation: Operation
    ) -> Outcome | None:
        responses, call = rounds.read(call.params)[1], rounds.first_round(call)
        if (run := self._runs.by_id.get(operation.id)) and operation.state is State.WAITING:
            # The next round carries this request's `_meta`, but always the first one's arguments.
            params = {**call.params, "arguments": run.call.arguments}
            run.call = structs.replace(run.call, params=params, origin=call.origin)
        async with waiter.in_time():
            await waiter.respond(token, responses)
        return await self._follow(operation, waiter, call, replayed=False)

    async def attend(self, operation: Operation, waiter: Waiter) -> Outcome | None:
        """Waits for an operation that this caller did not just ask for."""
        self._waiters[waiter] = None
        try:
            return await self._join(operation, waiter, None)
        finally:
            del self._waiters[waiter]

    async def _join(
        self, operation: Operation, waiter: Waiter, call: Call | None
    ) -> Outcome | None:
        outcome = await self._follow(operation, waiter, call, replayed=True)
        if outcome is None or outcome.operation.state is not State.UNKNOWN:
            return outcome
        try:
            async with waiter.in_time():
                reconciling = await self._recovery.pursue(
                    outcome.operation, waiter.caller.origin, call, waiter.deadline_at
                )
        except LedgerError:
            return outcome
        if reconciling:
            await waiter.until(reconciling, waiter.answer_by)
        return await self._follow(outcome.operation, waiter, call, replayed=True)

    async def _follow(
        self, operation: Operation, waiter: Waiter, call: Call | None, *, replayed: bool
    ) -> Outcome | None:
        following = Following(
            self.ledger, self._runs.by_id, waiter, operation, replayed=replayed, may_stop=bool(call)
        )
        return await following.outcome(
            lambda orphan: self._recovery.adopt(orphan, waiter.caller.origin, call)
        )

    async def make_task(self, operation: Operation) -> None:
        """From now on the operation goes on, whoever leaves. Raises LedgerError."""
        if run := self._runs.by_id.get(operation.id):
            run.onlookers.is_task = True
        await self.ledger.commit(transitions.make_task, operation.id)


def _is_worth_another_try(joined: Outcome, call: Call) -> bool:
    operation, tool = joined.operation, call.listed(call.connection)
    has_changed = operation.attempts and tool and tool.definition != operation.definition
    return joined.code in _WORTH_ANOTHER_TRY and not (operation.stopped_by or has_changed)
