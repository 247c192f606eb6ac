"""Whoever sets off a recovery, the work stays that of the operation's own caller."""

from onceward.core.operation import Operation
from onceward.engine.call import Call
from onceward.engine.recovery import Recovery
from onceward.upstream.exchange import Origin


class RecoveryOnBehalf(Recovery):
    async def recall(self, operation: Operation, origin: Origin, again: Call | None) -> Call | None:
        return await super().recall(operation, origin.on_behalf_of(operation.caller), again)
