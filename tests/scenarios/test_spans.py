"""A caller's trace reaches the server, with a span of ours in between if spans are exported."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from packeting import packet, post, start_service
from rig import NEW, OLD, free_port, operation, until, words
from test_packet_services import in_front_of
from waiting import PATIENCE

TRACE_ID, CALLERS_SPAN = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACE = {"traceparent": f"00-{TRACE_ID}-{CALLERS_SPAN}-01", "tracestate": "vendor=1"}
ANOTHER = {"traceparent": f"00-{'1' * 32}-{'2' * 16}-01", "tracestate": "proxy=2"}
SECRET = "s3cr3t-4111111111111111"


def trace_in(carrier):
    return {name.lower(): value for name, value in carrier.items() if name.lower() in TRACE}


@pytest.fixture
def collector(rig):
    """Takes OTLP over HTTP, from every gateway that the rig starts."""
    protocol = pytest.importorskip("opentelemetry.proto.collector.trace.v1.trace_service_pb2")

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            server.posts.append((self.path, self.headers["X-Team"], body))
            for batch in protocol.ExportTraceServiceRequest.FromString(body).resource_spans:
                server.resource = attributes(batch.resource)
                server.spans += [span for scope in batch.scope_spans for span in scope.spans]
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts, server.spans = [], []
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        rig.env["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
        yield server
        server.shutdown()


def attributes(holder):
    return {each.key: each.value.ListFields()[0][1] for each in holder.attributes}


def as_parent(span):
    return f"00-{span.trace_id.hex()}-{span.span_id.hex()}-01"


@pytest.mark.parametrize(
    ("over", "revision"), [("stdio", OLD), ("http", OLD), ("http", NEW), ("sse", "2024-11-05")]
)
def test_with_no_spans_a_callers_trace_goes_upstream_as_it_came(rig, over, revision):
    rig.configure(over=over, revision=revision)
    client = rig.http()
    for meta, headers in [(TRACE, {}), ({}, TRACE), (TRACE, ANOTHER)]:
        client.finish(client.send(client.tool_call("pay", {"ref": "a"}, meta=meta), headers))
    assert post(client.port, packet({"ref": "a"}, trace_context=TRACE), headers=ANOTHER).json
    assert post(client.port, packet({"ref": "a"}), headers=TRACE).json
    assert [trace_in(call["meta"]) for call in rig.calls()] == [TRACE] * 5
    if over != "stdio":
        assert [trace_in(call["headers"]) for call in rig.calls()] == [TRACE] * 5

    broken = {"traceparent": f"{TRACE['traceparent']}\r\nX-Extra: 1"}
    assert words(client.call("pay", {"ref": "b"}, meta=broken)) == "paid b"
    client.finish(client.send(client.tool_call("pay", {"ref": "c"}), {"traceparent": "nonsense"}))
    in_meta, in_header = rig.calls()[5:]
    assert (trace_in(in_meta["meta"]), trace_in(in_header["meta"])) == (broken, {})
    assert trace_in(in_meta["headers"] or {}) == trace_in(in_header["headers"] or {}) == {}

    client.finish(client.send(client.message("resources/read", {"uri": "bank://rates"}), TRACE))
    assert trace_in(rig.events("resources/read")[0]["params"]["_meta"]) == TRACE


def test_a_span_stands_between_the_callers_and_the_servers(rig, collector):
    rig.env |= {"OTEL_SERVICE_NAME": "payments", "OTEL_EXPORTER_OTLP_HEADERS": "x-team=blue"}
    rig.configure(over="http", revision=NEW)
    client, args = rig.http(), {"ref": SECRET}
    paid = client.call("pay", args, key=SECRET, meta=TRACE)
    client.finish(client.send(client.tool_call("pay", args), TRACE))
    post(client.port, packet(args, trace_context=TRACE))
    client.call("pay", args, key=SECRET, meta=TRACE)
    client.answer(client.start("pay", {**args, "fault": "rpc_error"}))
    unsampled = {"traceparent": TRACE["traceparent"][:-2] + "00"}
    client.call("pay", args, meta=unsampled)
    client.call("pay", {**args, "fault": "die_after"}, meta={"traceparent": 7, "tracestate": "a=1"})
    client.process.terminate()  # What is not yet exported goes now.
    assert client.process.wait(PATIENCE) == 0

    *continued, replay, failed, lost = collector.spans
    assert len(continued) == 3
    for span, call in zip(continued, rig.calls(), strict=False):
        assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE_ID, CALLERS_SPAN)
        sent = TRACE | {"traceparent": as_parent(span)}
        assert trace_in(call["meta"]) == trace_in(call["headers"]) == sent
        assert (span.name, span.kind, span.status.code) == ("tools/call pay", 2, 0)
    assert attributes(continued[0]) == {
        "mcp.method.name": "tools/call",
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "pay",
        "onceward.server": "bank",
        "onceward.operation.id": operation(paid)["id"],
        "onceward.state": "succeeded",
        "onceward.replayed": False,
    }
    assert attributes(replay) == attributes(continued[0]) | {"onceward.replayed": True}
    for span, error in [(failed, "-32050"), (lost, "OUTCOME_UNKNOWN")]:
        assert not span.parent_span_id and span.trace_id.hex() != TRACE_ID
        assert (span.status.code, attributes(span)["error.type"]) == (2, error)
    *_, unrecorded, last = (trace_in(call["meta"]) for call in rig.calls())
    assert unrecorded["traceparent"].split("-")[1::2] == [TRACE_ID, "00"]
    assert last.keys() == {"traceparent"} and lost.span_id.hex() in last["traceparent"]
    assert collector.resource["service.name"] == "payments"
    for path, team, body in collector.posts:
        assert (path, team) == ("/v1/traces", "blue") and SECRET.encode() not in body


def test_over_stdio_the_span_reaches_a_packet_service(rig, collector):
    in_front_of(rig, start_service(rig, "flask")[1])
    rig.env["OTEL_BSP_SCHEDULE_DELAY"] = "20"
    rig.stdio().call("order", {"ref": "a"}, meta=TRACE)
    (span,) = until(lambda: collector.spans)
    assert rig.events("effect")[0]["trace_context"] == TRACE | {"traceparent": as_parent(span)}
    assert (span.name, collector.resource["service.name"]) == ("tools/call order", "onceward")


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"OTEL_SDK_DISABLED": "true"}, None),
        ({"OTEL_TRACES_EXPORTER": "none"}, None),
        ({"OTEL_TRACES_EXPORTER": "console"}, "must be otlp"),
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, "must be http/protobuf"),
        ({"OTEL_BSP_MAX_QUEUE_SIZE": "-1"}, "max_queue_size"),
        ({"PYTHONPATH": "without-otel"}, "pip install '.[otel]'"),
    ],
)
def test_when_spans_cannot_be_had_the_trace_still_passes(rig, collector, variables, cause):
    (rig.home / "without-otel").mkdir()
    (rig.home / "without-otel" / "opentelemetry.py").write_text("raise ImportError")
    rig.env |= variables
    client = rig.stdio()
    client.call("pay", {"ref": "a"}, meta=TRACE)
    client.process.stdin.close()
    assert client.process.wait(PATIENCE) == 0
    assert trace_in(rig.calls()[0]["meta"]) == TRACE and collector.posts == []
    assert cause in rig.stderr() if cause else "No spans" not in rig.stderr()


def test_a_collector_that_is_down_holds_up_no_call_and_no_stop(rig, collector):
    rig.env["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{free_port()}"
    rig.env["OTEL_EXPORTER_OTLP_TIMEOUT"] = "3600"
    client = rig.stdio()
    assert words(client.call("pay", {"ref": "a"})) == "paid a"
    client.process.stdin.close()
    assert client.process.wait(PATIENCE) == 0 and "Traceback" not in rig.stderr()
