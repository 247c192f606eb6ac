"""Finishes a stream whose node died before it could send the answer."""

from msgspec import Raw

from onceward.front.gateway import Gateway
from onceward.front.http.durable import Recorder
from onceward.front.outbox import Letter, Outbox
from onceward.front.session import Inbound, Session
from onceward.ledger import records, streams
from onceward.ledger.streams import Kind, Stream
from onceward.protocol import jsonrpc
from onceward.protocol.jsonrpc import Answer, Request, Response
from onceward.protocol.rawjson import items, plain

_LOST = jsonrpc.error(
    jsonrpc.INTERNAL_ERROR,
    "The gateway restarted before it could answer. Send the request again: "
    "a write that was already sent is recognised",
)


async def finish(gateway: Gateway, session: Session, stream: Stream) -> None:
    ledger = gateway.engine.ledger
    if stream.request is None or not await ledger.write(streams.adopt, stream.id):
        return
    recorder = Recorder(gateway, stream.id, Outbox(gateway.engine.settings.max_stream_size))
    recording = gateway.helpers.start(recorder.record())
    requests = [_request(entry) for entry in items(Raw(stream.request))]
    if len(requests) > 1:
        lost = b",".join(jsonrpc.serialize(Response(request.id, _LOST)) for request in requests)
        recorder.pending.put(Letter(Kind.ANSWER, b"[%b]" % lost))
    else:
        await _answer(gateway, Inbound(requests[0], session, recorder), stream, recorder)
    recorder.pending.close()
    await recording


def _request(entry: Raw) -> Request:
    request_id, method, token = items(entry)
    params = {} if plain(token) is None else {"_meta": {"progressToken": token}}
    return Request(plain(request_id), plain(method), params)


async def _answer(gateway: Gateway, inbound: Inbound, stream: Stream, recorder: Recorder) -> None:
    if (answer := await _outcome(gateway, inbound, stream)) is None:
        gateway.engine.ledger.later(streams.delete, stream.id)
        return
    if not (inbound.watch and inbound.watch.owes):
        recorder.follows(None)
    body = jsonrpc.serialize(Response(inbound.id, answer))
    recorder.pending.put(Letter(Kind.ANSWER, body, on_written=inbound.written))


async def _outcome(gateway: Gateway, inbound: Inbound, stream: Stream) -> Answer | None:
    engine = gateway.engine
    try:
        operation = await engine.ledger.read(records.get, stream.operation or "")
        if operation is None or inbound.method not in ("tools/call", "tasks/result"):
            return _LOST
        watch = inbound.watching(engine.ledger)
        watch.answer_within(engine.settings.answer_within if operation.key is None else None)
        outcome = await engine.attend(operation, watch)
    finally:
        inbound.finish()
    if outcome is None:
        return None
    return gateway.translated(gateway.results.render(outcome, None), inbound.method, inbound.origin)
