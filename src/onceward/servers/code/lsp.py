"""Speaks the Language Server Protocol's JSON-RPC with one child process."""

import asyncio
import itertools
import json
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

_CONTENT_MODIFIED = -32801
_METHOD_NOT_FOUND = -32601
_ACKNOWLEDGED = {
    "client/registerCapability",
    "client/unregisterCapability",
    "window/showMessageRequest",
    "window/workDoneProgress/create",
    "workspace/diagnostic/refresh",
}


class Unanswered(Exception):
    """The language server gave no usable answer. The message continues its name."""


class Connection:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin and process.stdout
        self._process, self._input = process, process.stdin
        self._ids = itertools.count(1)
        self._waiting: dict[int, asyncio.Future[dict[str, Any] | None]] = {}
        self._jobs: set[str | int] = set()
        self._jobs_begun = 0
        self._reader = asyncio.create_task(self._read(process.stdout))

    @classmethod
    async def start(cls, command: Sequence[str], folder: Path) -> "Connection":
        pipe = asyncio.subprocess.PIPE
        try:
            process = await asyncio.create_subprocess_exec(
                *command, cwd=folder, stdin=pipe, stdout=pipe, start_new_session=True
            )
        except OSError as fault:
            raise Unanswered(f"could not be started: {fault}") from None
        return cls(process)

    @property
    def is_open(self) -> bool:
        return not self._reader.done()

    def notify(self, method: str, params: object) -> None:
        self._send({"method": method, "params": params})

    async def request(self, method: str, params: object) -> Any:
        """What a server says while it is indexing is partial, so then we ask again after that."""
        before = None
        while True:
            was_busy, begun = bool(self._jobs), self._jobs_begun
            answer = await self._ask(method, params)
            error, result = answer.get("error") or {}, answer.get("result")
            # Some servers report each request as a job. An answer that repeats is whole.
            is_partial = (was_busy or begun != self._jobs_begun) and before != [result]
            if error.get("code") != _CONTENT_MODIFIED and (
                method == "initialize" or not is_partial
            ):
                if error:
                    raise Unanswered(f"refused: {str(error.get('message'))[:500]}")
                return result
            before = [result]
            await asyncio.sleep(0.05)
            while self._jobs and self.is_open:
                await asyncio.sleep(0.05)

    async def _ask(self, method: str, params: object) -> dict[str, Any]:
        number = next(self._ids)
        self._waiting[number] = asyncio.get_running_loop().create_future()
        self._send({"id": number, "method": method, "params": params})
        try:
            answer = await self._waiting[number] if self.is_open else None
        except asyncio.CancelledError:
            self.notify("$/cancelRequest", {"id": number})
            raise
        finally:
            del self._waiting[number]
        if answer is None:
            raise Unanswered("stopped without an answer")
        return answer

    def _send(self, message: dict[str, Any]) -> None:
        if self.is_open:
            body = json.dumps({"jsonrpc": "2.0", **message}).encode()
            self._input.write(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))

    async def _read(self, output: asyncio.StreamReader) -> None:
        try:
            with suppress(EOFError, OSError, ValueError, LookupError, asyncio.LimitOverrunError):
                while True:
                    head = (await output.readuntil(b"\r\n\r\n")).lower()
                    length = int(head.partition(b"content-length:")[2].split()[0])
                    self._receive(json.loads(await output.readexactly(length)))
        finally:
            for waiter in self._waiting.values():
                if not waiter.done():
                    waiter.set_result(None)

    def _receive(self, message: dict[str, Any]) -> None:
        method, params = message.get("method"), message.get("params") or {}
        if method is None:
            if (waiter := self._waiting.get(message["id"])) and not waiter.done():
                waiter.set_result(message)
        elif method == "$/progress":
            if params["value"].get("kind") == "begin":
                self._jobs.add(params["token"])
                self._jobs_begun += 1
            elif params["value"].get("kind") == "end":
                self._jobs.discard(params["token"])
        elif method == "workspace/configuration":
            self._send({"id": message["id"], "result": [None] * len(params["items"])})
        elif method in _ACKNOWLEDGED:
            self._send({"id": message["id"], "result": None})
        elif "id" in message:
            error = {"code": _METHOD_NOT_FOUND, "message": f"{method} is not supported"}
            self._send({"id": message["id"], "error": error})

    async def close(self) -> None:
        self._input.close()
        if self._process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                if sys.platform == "win32":
                    self._process.kill()
                else:
                    os.killpg(self._process.pid, signal.SIGKILL)
        self._reader.cancel()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._process.wait(), 2)
