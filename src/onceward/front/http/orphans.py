"""Finishes a stream whose node died before it could send the answer."""

from msgspec import Raw

from onceward.front.http.durable import Recorder
from onceward.front.mcp.outbox import OutboundMessage, Outbox
from onceward.front.mcp.server import McpServer
from onceward.front.mcp.session import RequestContext, Session
from onceward.ledger.operations import records
from onceward.ledger.streams import streams
from onceward.ledger.streams.streams import Kind, Stream
from onceward.protocol import jsonrpc, translate
from onceward.protocol.jsonrpc import Answer, Request, Response
from onceward.protocol.rawjson import items, plain

_LOST = jsonrpc.error(
    jsonrpc.INTERNAL_ERROR,
    "Onceward was restarted before it could answer. Send the request again: "
    "a write that was already sent is recognised",
)


async def finish(mcp_server: McpServer, session: Session, stream: Stream) -> None:
    ledger = mcp_server.engine.ledger
    if stream.request is None or not await ledger.commit(streams.adopt, stream.id):
        return
    recorder = Recorder(mcp_server, stream.id, Outbox(mcp_server.engine.settings.max_stream_size))
    recording = mcp_server.helpers.start(recorder.record())
    requests = [_request(entry) for entry in items(Raw(stream.request))]
    if len(requests) > 1:
        lost = b",".join(jsonrpc.serialize(Response(request.id, _LOST)) for request in requests)
        recorder.pending.put(OutboundMessage(Kind.ANSWER, b"[%b]" % lost))
    else:
        await _answer(mcp_server, RequestContext(requests[0], session, recorder), stream, recorder)
    recorder.pending.close()
    await recording


def _request(entry: Raw) -> Request:
    request_id, method, token = items(entry)
    params = {} if plain(token) is None else {"_meta": {"progressToken": token}}
    return Request(plain(request_id), plain(method), params)


async def _answer(
    mcp_server: McpServer, context: RequestContext, stream: Stream, recorder: Recorder
) -> None:
    if (answer := await _outcome(mcp_server, context, stream)) is None:
        mcp_server.engine.ledger.defer(streams.delete, stream.id)
        return
    if not (context.waiter and context.waiter.owes):
        recorder.follows(None)
    body = jsonrpc.serialize(Response(context.id, answer))
    recorder.pending.put(OutboundMessage(Kind.ANSWER, body, on_written=context.written))


async def _outcome(mcp_server: McpServer, context: RequestContext, stream: Stream) -> Answer | None:
    engine = mcp_server.engine
    try:
        operation = await engine.ledger.read(records.get, stream.operation or "")
        if operation is None or context.method not in ("tools/call", "tasks/result"):
            return _LOST
        waiter = context.watching(engine.ledger)
        takes_receipt = operation.key is None or operation.listener is not None
        waiter.answer_within(engine.settings.answer_within if takes_receipt else None)
        outcome = await engine.attend(operation, waiter)
    finally:
        context.finish()
    if outcome is None:
        return None
    answer = mcp_server.results.render(outcome, None)
    return translate.answer_for(context.origin.client, context.method, answer, None)
