"""One attempt at a tool call, followed through the server's own task if it makes one."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Protocol

from msgspec import Struct

from onceward.protocol import jsonrpc, mcp
from onceward.protocol.jsonrpc import Answer
from onceward.protocol.rawjson import Fields, as_object, members, plain, string
from onceward.upstream.catalog import Tool
from onceward.upstream.exchange import Exchange, Listener, MaybeSent, NotSent, Outcome
from onceward.upstream.link import Link

POLL_FAILURES = 5  # In a row, before a task is given up.


TASK_FIELDS = frozenset({"task", "taskId"})  # A result with neither is no handle of a task.


class AttemptListener(Listener, Protocol):
    def note_bookmark(self, bookmark: Fields) -> None:
        """Notes how another process could pick the attempt up."""

    async def ask_all(self, requests: Fields) -> Fields:
        """Gets the caller's answers to a task's `inputRequests`, under the same keys."""


class Attempt(Struct):
    link: Link
    _listener: AttemptListener
    _exchange: Exchange | None = None
    _task_id: str | None = None

    def send(
        self,
        params: Fields,
        tool: Tool | None,
        passed_headers: Mapping[str, str] | None,
        as_task: bool,
    ) -> Exchange:
        """An answer that is an error, or has any of `TASK_FIELDS`, must go through `conclude`."""
        link = self.link
        if tool and tool.task_support and not link.is_new and self._wants_task(tool, as_task):
            params = {**params, "task": {}}
        mirrors = tool.mirrors if tool else None
        exchange = self._exchange = link.send(
            "tools/call", params, self._listener, mirrors=mirrors, passed_headers=passed_headers
        )
        exchange.on_bookmark = self._listener.note_bookmark
        return exchange

    def _wants_task(self, tool: Tool, as_task: bool) -> bool:
        if as_task:
            return tool.task_support in ("optional", "required")
        # A client that could have asked for a task, and did not, gets the server's own refusal.
        return tool.task_support == "required" and self._listener.origin.client.revision != mcp.OLD

    async def resume(self, bookmark: Fields) -> Outcome:
        if (task_id := string(bookmark.get("task"))) is not None:
            return await self._follow(task_id)
        exchange = self.link.expect(plain(bookmark["request"]), "tools/call", self._listener)
        self._exchange, exchange.on_bookmark = exchange, self._listener.note_bookmark
        self.link.route_progress(exchange.id, exchange)
        self.link.transport.resume(exchange, string(bookmark["cursor"]) or "")
        return await self.conclude(await exchange.ended)

    @property
    def has_left(self) -> bool:
        """Whether the server may have the call. If not, `cancel` sees to it that it never will."""
        if self._task_id is not None or (exchange := self._exchange) is None:
            return True
        return not (exchange.is_held or isinstance(exchange.outcome, NotSent))

    @property
    def outcome(self) -> Outcome | None:
        """The outcome, if it is already known to be final."""
        outcome = self._exchange.outcome if self._exchange and not self._task_id else None
        if isinstance(outcome, Answer):
            is_final = mcp.result_type(outcome) == "complete" and not self._task_in(outcome)
            return self._refusal(outcome) or (outcome if is_final else None)
        return outcome

    def cancel(self, reason: str, on_late_result: Callable[[Answer], None]) -> None:
        def ended(outcome: Outcome) -> None:
            # An error after our cancel only confirms the cancel.
            if isinstance(outcome, Answer) and not outcome.is_error:
                if (task_id := self._task_in(outcome)) is not None:
                    self.link.send("tasks/cancel", {"taskId": task_id}, self._listener)
                elif mcp.result_type(outcome) == "complete":
                    on_late_result(_untagged(outcome))

        if self._task_id is not None and self.link.settings.send_cancels:
            self.link.send("tasks/cancel", {"taskId": self._task_id}, self._listener)
        if (exchange := self._exchange) is not None:
            exchange.on_end = None if exchange.method == "tasks/get" else ended
            self.link.cancel(exchange, reason)

    async def conclude(self, outcome: Outcome) -> Outcome:
        if not isinstance(outcome, Answer):
            return outcome
        if (task_id := self._task_in(outcome)) is not None:
            return await self._follow(task_id)
        return self._refusal(outcome) or outcome

    def _refusal(self, answer: Answer) -> NotSent | None:
        """The new era checks headers and version before it runs anything."""
        if self.link.is_new and answer.error_code in (mcp.HEADER_MISMATCH, mcp.UNSUPPORTED_VERSION):
            if answer.error_code == mcp.UNSUPPORTED_VERSION:
                self.link.retire("it speaks another revision now")
            return NotSent(f"it refused the request: {answer.error_message}", stale=True)
        return None

    def _task_in(self, answer: Answer) -> str | None:
        if self.link.is_new:
            return string(answer.body.get("taskId")) if mcp.result_type(answer) == "task" else None
        is_handle = "task" in answer.body and "content" not in answer.body
        return string(members(answer.body["task"]).get("taskId")) if is_handle else None

    async def _follow(self, task_id: str) -> Outcome:
        self._task_id = task_id
        session = {} if self.link.is_new else self.link.transport.bookmark()
        self._listener.note_bookmark({**session, "task": task_id})
        return await (self._poll() if self.link.is_new else self._await_result())

    async def _ask_about_task(self, method: str, params: Fields) -> Outcome:
        """Asking changes nothing, so it is tried again. If that fails, the call is in doubt."""
        token = self._exchange.progress_token if self._exchange else None
        for failures in range(POLL_FAILURES):
            await asyncio.sleep(0.1 * (2**failures - 1))
            self._exchange = self.link.send(
                method, {"taskId": self._task_id, **params}, self._listener
            )
            if token is not None and self._exchange.outcome is None:
                self.link.route_progress(token, self._exchange)
            if isinstance(outcome := await self._exchange.ended, Answer):
                return outcome
            cause = outcome.reason
            if self.link.fault:
                break
        return MaybeSent(f"its task could not be followed: {cause}")

    async def _await_result(self) -> Outcome:
        outcome = await self._ask_about_task("tasks/result", {})
        if not isinstance(outcome, Answer) or not outcome.is_error:
            return _untagged(outcome) if isinstance(outcome, Answer) else outcome
        # The error is the call's own only if the task is still known, and failed.
        task = await self._ask_about_task("tasks/get", {})
        if isinstance(task, Answer) and string(task.body.get("status")) == "failed":
            return outcome
        return MaybeSent(f"its task was lost or cancelled: {outcome.error_message}")

    async def _poll(self) -> Outcome:
        answered: set[str] = set()
        while True:
            task = await self._ask_about_task("tasks/get", {})
            if not isinstance(task, Answer):
                return task
            status = string(task.body.get("status"))
            if task.is_error or status == "cancelled":
                return MaybeSent(f"its task was lost or cancelled: {task.error_message}")
            if status in ("completed", "failed"):
                body = as_object(task.body.get("result" if status == "completed" else "error"))
                return Answer(body, status == "failed") if body else _NO_RESULT
            asked = members(task.body.get("inputRequests"))
            if requests := {key: entry for key, entry in asked.items() if key not in answered}:
                responses = await self._listener.ask_all(requests)
                answered.update(responses)
                await self._ask_about_task("tasks/update", {"inputResponses": responses})
                continue
            interval = plain(task.body.get("pollIntervalMs"))
            await asyncio.sleep(max(interval, 20) / 1000 if type(interval) is int else 0.5)


_NO_RESULT = jsonrpc.error(jsonrpc.INTERNAL_ERROR, "The server's task ended without a result")


def _untagged(answer: Answer) -> Answer:
    """Without the mark of the server's task, which the caller never knew."""
    return Answer(mcp.without_meta(answer.body, mcp.RELATED_TASK), answer.is_error)
