"""An operation as --json, the API and events show it. Programs depend on these names."""

from onceward.core import approvers
from onceward.core.envelope import context_id_in
from onceward.core.operation import ACTIVE, Delivery, Operation
from onceward.core.text import timestamp
from onceward.protocol.rawjson import Fields


def of_operation(operation: Operation) -> Fields:
    is_awaited = operation.delivery is not Delivery.MISSED
    return {
        "id": operation.id,
        "state": operation.state,
        "server": operation.server,
        "tool": operation.tool,
        "key": operation.key,
        "context_id": context_id_in(operation.key),
        "source": operation.source,
        "effect": operation.shown_effect,
        "principal": operation.principal,
        "conversation": operation.conversation,
        "undoes": operation.undoes,
        "created_at": timestamp(operation.created_at),
        "updated_at": timestamp(operation.updated_at),
        "node": operation.owner,
        "code": operation.code,
        "detail": operation.detail,
        "redacted": operation.redacted,
        "version": operation.version,
        "pause": operation.pause,
        "approvers": approvers.lists_of(operation) if operation.approvers else None,
        "caller_waits": is_awaited if operation.state in ACTIVE else None,
    }
