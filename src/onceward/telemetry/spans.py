"""An OpenTelemetry span for each call: a child of the caller's, and the parent of the server's."""

import threading
import time

from msgspec import structs
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

import onceward
from onceward.core import trace_context
from onceward.core.operation import Code, State
from onceward.engine import Call, Waiter
from onceward.engine.call import Outcome
from onceward.protocol.rawjson import members
from onceward.telemetry.naming import OTHER, ending_of, tool_of

FLUSH_WITHIN = 2.0  # At a stop. A collector that is down must not hold a restart up.

_W3C = TraceContextTextMapPropagator()


class Spans:
    def __init__(self) -> None:
        own = Resource.create({"service.name": "onceward", "service.version": onceward.__version__})
        resource = own.merge(OTELResourceDetector().detect())  # The variables win.
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("onceward", onceward.__version__)
        self._open: dict[Waiter, Span] = {}

    def begin(self, call: Call, waiter: Waiter) -> Call:
        meta = members(call.params.get("_meta"))
        span = self._open[waiter] = self._tracer.start_span(
            "tools/call",
            _W3C.extract(trace_context.found_in(meta), Context()),
            SpanKind.SERVER,
            {
                "mcp.method.name": "tools/call",
                "gen_ai.operation.name": "execute_tool",
                "onceward.server": call.backend.name,
            },
            start_time=time.time_ns() - int((time.monotonic() - waiter.arrived_at) * 1e9),
        )
        meta.pop(trace_context.STATE, None)  # It is put back if it belongs to this trace.
        _W3C.inject(meta, set_span_in_context(span))
        return structs.replace(call, params={**call.params, "_meta": meta})

    def end(self, call: Call, waiter: Waiter, outcome: Outcome | None) -> None:
        span = self._open.pop(waiter)
        if not span.is_recording():
            return
        state, code, replayed = ending_of(waiter, outcome)
        if (tool := tool_of(call)) != OTHER:  # A first call begins before the tools are listed.
            span.update_name(f"tools/call {tool}")
            span.set_attribute("gen_ai.tool.name", tool)
        span.set_attributes({"onceward.state": str(state), "onceward.replayed": replayed})
        if operation_id := outcome.operation.id if outcome else waiter.operation_id:
            span.set_attribute("onceward.operation.id", operation_id)
        if code:
            span.set_attribute("onceward.code", str(code))
        answer, rpc_code = outcome and outcome.answer, None
        if answer and answer.is_error and not code:
            span.set_attribute("rpc.response.status_code", rpc_code := str(answer.error_code))
        if error := rpc_code or _error_type(state, code):
            span.set_attribute("error.type", error)
            span.set_status(StatusCode.ERROR)
        span.end()

    def close(self) -> None:
        flushing = threading.Thread(target=self._provider.shutdown, name="spans", daemon=True)
        flushing.start()
        flushing.join(FLUSH_WITHIN)


def _error_type(state: str, code: str) -> str | None:
    if code and code != Code.STILL_RUNNING:
        return str(code)
    return {State.FAILED.value: "tool_error", "refused": "refused"}.get(state)
