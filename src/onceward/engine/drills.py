"""Puts a reconcile rule to the test around one real write, as if that write's answer were lost.

The ledger keeps the real answer. A wrong rule would otherwise cause the very harm that the drill is
to prevent: a second write, or an outcome that nobody knows.
"""

import asyncio

from msgspec import Struct, structs

from onceward.core import recovered
from onceward.core.expressions import ExpressionError, Variables
from onceward.core.operation import Operation
from onceward.core.policy import Check
from onceward.engine import describe, rules
from onceward.engine.call import Call
from onceward.ledger import Ledger
from onceward.protocol.jsonrpc import Answer

LEAST_PATIENCE = 2.0


class Sighting(Struct, frozen=True):
    """Times are since the write was sent."""

    seen: Variables | None  # What the rule saw when it said "done".
    seen_at: float
    missed_at: float | None  # When the last read began that said "not done".


async def says_done_of_another(call: Call, check: Check, ledger: Ledger) -> bool:
    """For an equal write that was never sent. Raises Undecided."""
    other = structs.replace(call, key=f"drill/{ledger.world.uuid()}")
    description = describe.describe(other, other.route)
    operation = describe.new_operation(other, other.route, description, None, ledger, 0, 0)
    return await rules.look(other, check, rules.variables(other, operation)) is not None


async def watch(
    call: Call, check: Check, operation: Operation, sent_at: float, ledger: Ledger
) -> Sighting:
    """Reads until the rule says "done", or for twice as long as it allows. Raises Undecided."""
    now, missed_at, pause = ledger.world.now, None, 0.02
    give_up_at = now() + max(2 * (check.settle or 0), LEAST_PATIENCE)
    while True:
        began_at = now()
        seen = await rules.look(call, check, rules.variables(call, operation))
        if seen or began_at >= give_up_at:
            return Sighting(seen, began_at - sent_at, missed_at)
        missed_at = began_at - sent_at
        await asyncio.sleep(pause := min(2 * pause, 1))


def recover(check: Check, seen: Variables) -> Answer | None:
    """Raises Undecided."""
    try:
        return recovered.as_answer(check.result.evaluate(seen)) if check.result else None
    except (ExpressionError, ValueError) as fault:
        raise rules.Undecided(str(fault)) from None
