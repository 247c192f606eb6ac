"""`--log-json`: a line for each call, and for each HTTP request that was turned away."""

import logging
import time

from onceward.core import trace_context
from onceward.engine import Call, Waiter
from onceward.engine.call import Outcome
from onceward.protocol.rawjson import Fields, members
from onceward.telemetry.naming import ending_of, tool_of

log = logging.getLogger("onceward.requests")
log.setLevel(logging.WARNING)  # Silent until it is asked for.


class CallLog:
    begin = None

    def end(self, call: Call, waiter: Waiter, outcome: Outcome | None) -> None:
        state, code, replayed = ending_of(waiter, outcome)
        trace = trace_context.found_in(members(call.params.get("_meta")))
        _, trace_id, span_id, *_ = trace.get(trace_context.PARENT, "--").split("-")
        fields = {
            "operation": outcome.operation.id if outcome else waiter.operation_id,
            "principal": call.origin.principal,
            "server": call.backend.name,
            "tool": tool_of(call),
            "state": state,
            "code": code or None,
            "replayed": replayed,
            "duration_ms": round(1000 * (time.monotonic() - waiter.arrived_at), 3),
            "trace_id": trace_id or None,
            "span_id": span_id or None,
        }
        _write("call", fields)


def refused(status: int, route: str | None, client: str | None) -> None:
    """`route` is one of our own paths, since a path that a client made up may hold its token."""
    _write("refused", {"status": status, "route": route, "client": client})


def _write(event: str, fields: Fields) -> None:
    log.info(event, extra={"fields": fields})
