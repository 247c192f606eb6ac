"""Lean MCP clients. `request` gives the response, or raises ConnectionError if the wire broke."""

import asyncio
import contextlib
import itertools
import json

from clients import HELLO, INFO, META, NEW, OLD, TIMED_OUT

IDS = itertools.count(1)
STAMP = {META + "protocolVersion": NEW, META + "clientCapabilities": {}, META + "clientInfo": INFO}


def encode(method, params, **more):
    return json.dumps({"jsonrpc": "2.0", **more, "method": method, "params": params}).encode()


class Wire:
    def __init__(self, era):
        self.era = era
        self.name = f"{type(self).__name__.lower()} {era}"

    async def greet(self):
        if self.era == OLD:
            if "error" in (response := await self.request("initialize", HELLO)):
                raise ConnectionError(response)
            await self.notify("notifications/initialized", {})

    async def request(self, method, params, *, may_be_cut=True):
        if self.era == NEW:
            params = {**params, "_meta": {**STAMP, **params.get("_meta", {})}}
        return await self._exchange(next(IDS), method, params, may_be_cut)


class Stdio(Wire):
    def __init__(self, era, reader, writer):
        super().__init__(era)
        self._writer, self._open = writer, {}
        self._reading = asyncio.create_task(self._read(reader))

    async def notify(self, method, params):
        self._write(encode(method, params))

    def _write(self, line):
        if self._reading.done() or self._writer.is_closing():
            raise ConnectionError("the gateway has gone")
        self._writer.write(line + b"\n")

    async def _exchange(self, request_id, method, params, may_be_cut):
        self._write(encode(method, params, id=request_id))
        response = self._open[request_id] = asyncio.get_running_loop().create_future()
        try:
            return await response
        except asyncio.CancelledError:
            with contextlib.suppress(ConnectionError):
                reason = {"requestId": request_id, "reason": TIMED_OUT}
                self._write(encode("notifications/cancelled", reason))
            raise
        finally:
            del self._open[request_id]

    async def _read(self, reader):
        while (line := await reader.readline()).endswith(b"\n"):
            message = json.loads(line)
            if (response := self._open.get(message.get("id"))) and not response.done():
                response.set_result(message)
        for response in self._open.values():
            if not response.done():
                response.set_exception(ConnectionError("the gateway has gone"))

    def close(self):
        self._writer.close()


class Http(Wire):
    def __init__(self, era, port):
        super().__init__(era)
        self._port, self._session = port, None
        self._idle, self._busy = [], set()

    async def notify(self, method, params):
        await self._post(encode(method, params), "")

    async def _exchange(self, request_id, method, params, may_be_cut):
        mirrored = ""
        if self.era == NEW:
            mirrored = f"mcp-method: {method}\r\nmcp-name: {params.get('name', '')}\r\n"
        body = await self._post(encode(method, params, id=request_id), mirrored, may_be_cut)
        events = [line[5:] for line in body.split(b"\n") if line.startswith(b"data:")]
        for message in map(json.loads, filter(bytes.strip, events or [body])):
            if "method" not in message:
                return message
        raise ConnectionError("the stream ended without an answer")

    async def _post(self, body, headers, may_be_cut=True):
        if self._port is None:
            raise ConnectionError("the gateway has gone")
        if self._session:
            headers += f"mcp-session-id: {self._session}\r\n"
        head = (
            f"POST /mcp HTTP/1.1\r\nhost: 127.0.0.1:{self._port}\r\n{headers}"
            "content-type: application/json\r\naccept: application/json, text/event-stream\r\n"
            f"mcp-protocol-version: {self.era}\r\ncontent-length: {len(body)}\r\n\r\n"
        )
        reader, writer = await self._connection()
        if may_be_cut:
            self._busy.add(writer)
        try:
            writer.write(head.encode() + body)
            answer = await self._response(reader)
        except BaseException:
            writer.transport.abort()
            raise
        finally:
            self._busy.discard(writer)
        self._idle.append((reader, writer))
        return answer

    async def _connection(self):
        while self._idle:
            reader, writer = self._idle.pop()
            if not (writer.is_closing() or reader.at_eof()):
                return reader, writer
            writer.transport.abort()
        return await asyncio.open_connection("127.0.0.1", self._port)

    async def _response(self, reader):
        try:
            status, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            fields = (line.split(": ", 1) for line in lines)
            headers = {name.lower(): value for name, value in fields}
            assert status.split()[1] != "500", status
            if status.split()[1] in ("502", "504"):
                raise ConnectionError("the balancer got no answer")
            self._session = headers.get("mcp-session-id", self._session)
            if "content-length" in headers:
                return await reader.readexactly(int(headers["content-length"]))
            body = b""
            while size := int(await reader.readuntil(b"\r\n"), 16):
                body += (await reader.readexactly(size + 2))[:-2]
            await reader.readexactly(2)
        except asyncio.IncompleteReadError:
            raise ConnectionError("the connection was cut") from None
        return body

    def cut(self):
        """Cuts the connections that await an answer, and says how many there were."""
        cut, self._busy = self._busy, set()
        for writer in cut:
            writer.transport.abort()
        return len(cut)

    def close(self):
        self._port = None  # It may soon be someone else's.
        for _, writer in self._idle:
            writer.transport.abort()
