"""One WebSocket: any number of calls, each opened by an INIT."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import Raw

from onceward.concurrency import Background
from onceward.core import contract, envelope
from onceward.core.callers import Caller
from onceward.core.contract import Refusal
from onceward.core.envelope import Envelope
from onceward.core.operation import Code
from onceward.core.schemas import Fault
from onceward.front.http.exchange import KEEP_ALIVE, HttpError, HttpExchange
from onceward.front.packets.answers import Reply
from onceward.front.packets.calls import refusal_for
from onceward.front.packets.streams import Following, Streams
from onceward.protocol.rawjson import Fields, as_object, encode, members, plain, string

MAX_CALLS = 256  # Open at once on one socket.
RESTARTING, UNAUTHORIZED = 1012, 1008


class WebSocket:
    """`identify` checks the handshake's token again, since a socket can outlive it."""

    def __init__(
        self, shared: Streams, exchange: HttpExchange, identify: Callable[[], Awaitable[Caller]]
    ) -> None:
        self._shared, self._exchange, self._identify = shared, exchange, identify
        self._calls, self._is_open = Background(), True

    async def run(self) -> None:
        exchange = self._exchange
        await exchange.receive()
        await exchange.send({"type": "websocket.accept", "headers": exchange.response_headers})
        beating = asyncio.create_task(self._beat())
        try:
            while (event := await exchange.receive())["type"] == "websocket.receive":
                text = event.get("text")
                await self._take(event["bytes"] if text is None else text.encode())
        finally:
            self._is_open = False
            beating.cancel()
            await self._calls.cancel()

    async def _beat(self) -> None:
        """A page in a browser cannot see the protocol's own pings."""
        while True:
            await asyncio.sleep(KEEP_ALIVE)
            await self._send({"type": "HEARTBEAT"})

    async def _take(self, data: bytes) -> None:
        message: Fields = {}
        try:
            message = contract.parse(data)
            match string(message.get("type")):
                case "INIT":
                    await self._open(*_read_init(message))
                case "HEARTBEAT":
                    await self._send({"type": "HEARTBEAT_ACK"})
                case "HEARTBEAT_ACK":
                    pass
                case _:
                    raise _invalid([Fault("$.type", "must be INIT or HEARTBEAT")])
        except Refusal as refusal:
            asked = envelope.read(members(message.get("packet")))[0]
            about = _about(asked, string(message.get("endpoint")))
            await self._refuse(about, Reply(asked, refusal))

    async def _open(self, endpoint: str, fields: Fields, after: int | None) -> None:
        try:
            caller = await self._identify()
        except HttpError as fault:
            if fault.status == 503:  # The token may well be good.
                raise Refusal("SERVER_UNAVAILABLE", str(fault)) from None
            return await self._close(UNAUTHORIZED, "The token is no longer valid")
        if len(self._calls) >= MAX_CALLS:
            raise Refusal("OVERLOADED", f"A socket may have {MAX_CALLS} calls open")
        following = Following(self._shared, caller, endpoint, fields)
        self._calls.start(self._serve(following, _about(following.asked, endpoint), after))
        return None

    async def _serve(self, following: Following, about: Fields, after: int | None) -> None:
        try:
            if after:
                await following.check(after)
            if refused := await following.start():
                return await self._refuse(about, refused)
            await self._send({"type": "INIT_ACK", **about})
            async with contextlib.aclosing(following.messages(after)) as messages:
                async for number, message in messages:
                    await self._pass_on({"type": "DATA", **about, "sequence": number}, message)
        except Exception as fault:
            await self._refuse(about, Reply(following.asked, refusal_for(fault)))
        finally:
            following.abandon()
        return None

    async def _pass_on(self, head: Fields, message: Fields | Reply) -> None:
        if not isinstance(message, Reply):
            await self._send(head | message)
        elif message.refusal and message.refusal.error["code"] == Code.STILL_RUNNING:
            await self._close(RESTARTING, "This node is stopping. Connect again")
        else:
            await self._send(head | {"kind": "answer", "packet": Raw(message.body)})
            message.report(written=self._is_open)

    async def _refuse(self, about: Fields, reply: Reply) -> None:
        await self._send({"type": "ERROR", **about, "packet": Raw(reply.body)})

    async def _send(self, message: Fields) -> None:
        await self._emit({"type": "websocket.send", "text": encode(message).decode()})

    async def _close(self, code: int, reason: str) -> None:
        await self._emit({"type": "websocket.close", "code": code, "reason": reason})
        self._is_open = False

    async def _emit(self, event: dict[str, Any]) -> None:
        try:
            if self._is_open:
                await self._exchange.send(event)
        except (OSError, RuntimeError):  # The two ways in which uvicorn says that it has closed.
            self._is_open = False


def _about(asked: Envelope, endpoint: str | None) -> Fields:
    """What tells a client which of its calls a message belongs to."""
    endpoint = endpoint and endpoint.removeprefix("/v1/")
    return {"context_id": asked.context_id or None, "endpoint": endpoint}


def _read_init(message: Fields) -> tuple[str, Fields, int | None]:
    endpoint, packet = string(message.get("endpoint")), as_object(message.get("packet"))
    after, faults = plain(message.get("after")), []
    if not (endpoint and endpoint.isprintable()):
        faults.append(Fault("$.endpoint", 'must be "server/tool"'))
    if packet is None:
        faults.append(Fault("$.packet", "must be an object"))
    if after is not None and not (type(after) is int and 0 <= after < 2**31):
        faults.append(Fault("$.after", "must be the last sequence number that came"))
    if faults or endpoint is None or packet is None:
        raise _invalid(faults)
    return endpoint.removeprefix("/v1/"), packet, after


def _invalid(faults: list[Fault]) -> Refusal:
    return contract.with_faults("INVALID_PACKET", "The message", faults)
