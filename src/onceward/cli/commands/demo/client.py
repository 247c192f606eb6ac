"""An ordinary MCP client on stdio. It times out as the official ones do, and sends no key."""

import asyncio
import contextlib
import itertools
import json
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any

from onceward.cli.exits import Failure

ANSWER_TIMEOUT = 30.0


class Client:
    def __init__(self, server: asyncio.subprocess.Process) -> None:
        assert server.stdin is not None and server.stdout is not None
        self._input, self._output = server.stdin, server.stdout
        self._ids = itertools.count(1)

    def send(self, method: str, **fields: Any) -> None:
        self._input.write(json.dumps({"jsonrpc": "2.0", "method": method, **fields}).encode())
        self._input.write(b"\n")

    async def request(self, method: str, params: Any, timeout: float = ANSWER_TIMEOUT) -> Any:
        """Raises TimeoutError, once it has told the server that it gave up."""
        request_id = next(self._ids)
        self.send(method, id=request_id, params=params)
        try:
            return await asyncio.wait_for(self._result(request_id), timeout)
        except TimeoutError:
            cancel = {"requestId": request_id, "reason": "Request timed out"}
            self.send("notifications/cancelled", params=cancel)
            raise

    async def _result(self, request_id: int) -> Any:
        async for line in self._output:
            message = json.loads(line)
            if message.get("id") == request_id and "error" in message:
                raise Failure(f"The demo's call failed: {message['error']['message']}")
            if message.get("id") == request_id:
                return message["result"]
        raise Failure("The demo's server ended before it answered")

    def hang_up(self) -> None:
        self._input.close()


@contextlib.asynccontextmanager
async def connected(command: Sequence[str], folder: Path) -> AsyncIterator[Client]:
    pipe = asyncio.subprocess.PIPE
    # In a session of its own, Ctrl-C reaches it only as the end of its input.
    server = await asyncio.create_subprocess_exec(
        *command, stdin=pipe, stdout=pipe, cwd=folder, start_new_session=True
    )
    client = Client(server)
    try:
        hello = {"protocolVersion": "2025-11-25", "capabilities": {}}
        await client.request(
            "initialize", {**hello, "clientInfo": {"name": "demo", "version": "1"}}
        )
        client.send("notifications/initialized")
        await client.request("tools/list", {})
        yield client
    finally:
        client.hang_up()
        try:
            await asyncio.wait_for(server.communicate(), ANSWER_TIMEOUT)
        except TimeoutError:
            server.kill()
            await server.wait()
