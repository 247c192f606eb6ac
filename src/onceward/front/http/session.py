"""An HTTP session as this node holds it, with its stream for unprompted messages."""

import hashlib

from msgspec import Raw

from onceward.core.callers import Caller
from onceward.front.http import durable, orphans
from onceward.front.http.durable import Reader, Recorder
from onceward.front.http.exchange import HttpExchange
from onceward.front.mcp.outbox import Outbox
from onceward.front.mcp.server import McpServer
from onceward.front.mcp.session import Session
from onceward.ledger.streams import streams
from onceward.ledger.streams.streams import Stream
from onceward.protocol import mcp
from onceward.protocol.mcp import Client
from onceward.protocol.rawjson import encode, members, plain

BACKLOG = 1 << 16  # For a session that has not opened its stream, and may never do so.


class HttpSession:
    def __init__(self, mcp_server: McpServer, session_id: str, caller: Caller) -> None:
        self.id, self._mcp_server, self._ledger = session_id, mcp_server, mcp_server.engine.ledger
        stream_id = hashlib.sha256(session_id.encode()).hexdigest()[:32]
        self._recorder = Recorder(mcp_server, stream_id, Outbox(BACKLOG))
        self.session = Session(session_id, caller, self._ledger, self._recorder)
        self.seen_at = self.stored_at = self._ledger.world.monotonic()
        self.mail_read_at = 0.0
        self.users = 0
        self._readers: dict[str, Reader] = {}
        self._sent: int | None = None  # How much of the unprompted stream has gone out.

    def __enter__(self) -> None:
        """While it is in use, it does not expire."""
        self.users += 1

    def __exit__(self, *_: object) -> None:
        self.users -= 1
        self.seen_at = self._ledger.world.monotonic()

    def profile(self) -> bytes:
        client, uris = self.session.origin.client, sorted(self.session.uris)
        declared = {
            "revision": client.revision,
            "capabilities": client.capabilities,
            "info": client.info,
        }
        return encode({**declared, "log_level": client.log_level, "uris": uris})

    def read_profile(self, profile: bytes) -> Client:
        fields = members(Raw(profile))
        self.session.uris = set(plain(fields["uris"]))
        info = fields["info"] if plain(fields["info"]) else None
        capabilities = members(fields["capabilities"])
        return Client(plain(fields["revision"]), capabilities, info, plain(fields["log_level"]))

    async def stream(self, exchange: HttpExchange) -> None:
        """Answers a GET: the rest of one stream, or the unprompted messages from here on."""
        stream_id, after = self._recorder.id, None
        if last_event_id := exchange.headers.get("last-event-id"):
            stream, after = await durable.find(self._mcp_server, self.id, last_event_id)
            stream_id = stream.id
        is_unprompted = stream_id == self._recorder.id
        if earlier := self._readers.get(stream_id):
            earlier.stop()  # Each message goes on one connection only.
        start = await self._begin_recording(earlier) if is_unprompted else 0
        reader = Reader(self._mcp_server, exchange, stream_id, start if after is None else after)
        self._readers[stream_id] = reader
        try:
            await exchange.open_stream()
            if after is None and self.session.origin.client.revision >= mcp.OLD:
                await exchange.write(durable.priming_event(stream_id, start))
            await reader.run(self._finish_orphan, is_urgent=not is_unprompted)
        finally:
            if self._readers.get(stream_id) is reader:
                del self._readers[stream_id]
                self._sent = reader.sent if is_unprompted else self._sent

    async def _begin_recording(self, earlier: Reader | None) -> int:
        ledger, stream_id = self._ledger, self._recorder.id
        await ledger.commit(streams.create, stream_id, self.id, None, None)
        if self._sent is None:
            stream = await ledger.read(streams.get, stream_id)
            self._sent = stream.last if stream else 0
            self._recorder.pending.limit = self._mcp_server.engine.settings.max_stream_size
            self._mcp_server.helpers.start(self._recorder.record())
        return earlier.sent if earlier else self._sent

    def _finish_orphan(self, stream: Stream) -> None:
        self._mcp_server.helpers.start(orphans.finish(self._mcp_server, self.session, stream))

    def stop_streams(self) -> None:
        for reader in self._readers.values():
            reader.stop()

    def vacate(self) -> None:
        self.stop_streams()
        self._recorder.pending.close()
        self._mcp_server.end(self.session)
