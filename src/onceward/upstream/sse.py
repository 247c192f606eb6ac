"""A server behind HTTP+SSE, the transport of 2024-11-05: one stream carries all that it says."""

import asyncio

import aiohttp
from yarl import URL

from onceward.protocol import jsonrpc
from onceward.protocol.framing import EventReader
from onceward.protocol.jsonrpc import Message
from onceward.upstream.exchange import Exchange, Unavailable
from onceward.upstream.transport import Receiver
from onceward.upstream.web import FAULTS, HANDSHAKE, WebTransport, is_stream


class Sse(WebTransport):
    async def open(self, receiver: Receiver) -> None:
        await super().open(receiver)
        try:
            self._url, response = await self._follow("GET", self._url, {})
        except FAULTS as fault:
            raise Unavailable(self._judge_fault(fault).reason) from None
        if not is_stream(response):
            response.release()
            advice = self._advice(response) or ", and no event stream"
            raise Unavailable(f"it answered HTTP {response.status}{advice}")
        endpoint: asyncio.Future[URL | None] = asyncio.get_running_loop().create_future()
        self._tasks.start(self._read(response, endpoint))
        target = await asyncio.shield(endpoint)
        if target is None or target.origin() != self._url.origin():
            raise Unavailable("its event stream named no endpoint on the same origin")
        self._endpoint = target

    def send(self, message: Message, exchange: Exchange | None) -> None:
        posting = self._post(jsonrpc.serialize(message), exchange)
        if exchange is None:
            self._tasks.start(posting)
        else:
            exchange.is_held = True
            self._start(exchange, posting)

    async def confirm(self, message: Message) -> None:
        await self._post(jsonrpc.serialize(message), None)

    async def _read(
        self, response: aiohttp.ClientResponse, endpoint: asyncio.Future[URL | None]
    ) -> None:
        cause = "its event stream closed"
        try:
            async with response:
                async for event in self._events(response, EventReader(self.max_message)):
                    if event.name == "message" and event.data:
                        self._receiver.receive(event.data, None)
                    elif event.name == "endpoint" and not endpoint.done():
                        path = event.data.decode().strip() if isinstance(event.data, bytes) else ""
                        endpoint.set_result(self._url.join(URL(path)))
        except FAULTS as fault:
            cause = self._judge_fault(fault).reason
        if not endpoint.done():
            endpoint.set_result(None)
        self._receiver.lose(cause)

    async def _post(self, body: bytes, exchange: Exchange | None) -> None:
        url, headers = self._endpoint, exchange.headers if exchange else {}
        try:
            if exchange and exchange.method in HANDSHAKE:
                self._endpoint, response = await self._follow("POST", url, headers, body, exchange)
            else:
                response = await self._request("POST", url, headers, body, exchange)
            async with response:
                if response.status < 300:
                    return
                failure = self._judge_status(response, session_is_dead=response.status == 404)
        except FAULTS as fault:
            failure = self._judge_fault(fault)
        if failure.status in (400, 404):
            self._receiver.retire("its session has ended")
        if exchange:
            self._receiver.end(exchange, failure)
