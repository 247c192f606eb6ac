"""What the page asks for that takes servers: an undo, and resuming or cancelling a plan's run."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Collection
from contextlib import AbstractAsyncContextManager
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from onceward.concurrency import Background
from onceward.console import runs
from onceward.console.access import Request
from onceward.core.callers import LOCAL_USER
from onceward.core.operation import Operation
from onceward.core.text import one_line
from onceward.engine.decisions import Forbidden, Refused
from onceward.ledger.runs.plan_runs import ENDED, PlanRun, RunState
from onceward.node import Node
from onceward.plans import queries, undoing
from onceward.plans.runner import check_may_drive
from onceward.plans.undoing import Preview, Selection, Verdict
from onceward.protocol.rawjson import Fields, canonical, encode

# Gives a node that has the servers with these fingerprints, as far as it can find them.
OpenNode = Callable[[Collection[str]], AbstractAsyncContextManager[Node]]

SHOWN = 500  # Writes in a preview.

_Name = Annotated[str, Meta(min_length=1, max_length=255, pattern=r"^[^\x00]*$")]


class _Undo(Struct, frozen=True, forbid_unknown_fields=True):
    id: _Name | None = None  # Of an operation or of a run.
    conversation: _Name | None = None
    digest: str = ""  # Of the preview that the person agreed to.

    def __post_init__(self) -> None:
        if (self.id is None) == (self.conversation is None):
            raise ValueError("Give either `id` or `conversation`")


class _Resume(Struct, frozen=True, forbid_unknown_fields=True):
    undo: Literal["retry", "skip"] | None = None


class Jobs:
    """A request is answered once its run is on record. The run then goes on by itself."""

    def __init__(self, open_node: OpenNode) -> None:
        self._open_node, self._tasks = open_node, Background()

    async def aclose(self) -> None:
        await self._tasks.cancel()

    async def preview(self, request: Request) -> Fields:
        writes, servers = await _select(request, msgspec.convert(request.query, _Undo))
        async with self._open_node(servers) as node:
            entries = await undoing.preview(node.ledger, node.engine.backends, writes)
        count = sum(entry.verdict is Verdict.UNDO for entry in entries)
        return {
            "writes": list(map(_shown, entries[:SHOWN])),
            "more": len(entries[SHOWN:]),
            "count": count if undoing.has_work(entries) else 0,
            "digest": _digest(entries),
        }

    async def undo(self, request: Request) -> Fields:
        asked, viewer = msgspec.json.decode(request.body, type=_Undo), request.viewer
        writes, servers = await _select(request, asked)

        async def store(node: Node) -> PlanRun:
            entries = await undoing.preview(node.ledger, node.engine.backends, writes)
            if _digest(entries) != asked.digest or not undoing.has_work(entries):
                raise Refused("Something has changed since this preview. Look again")
            return await node.plans.store_undo(entries, LOCAL_USER if viewer.has_ledger else viewer)

        return await self._start(servers, store)

    async def resume(self, request: Request) -> Fields:
        run = await request.ledger.read(runs.visible_plan, request.viewer, request.subject)
        asked = msgspec.json.decode(request.body or b"{}", type=_Resume)
        if asked.undo and not request.viewer.is_operator:
            raise Forbidden("Only an operator decides about an undo that failed")
        if not request.viewer.is_operator or run.state is RunState.STORED:
            check_may_drive(request.viewer, run)

        async def prepare(node: Node) -> PlanRun:
            _check_may_take(node, run)
            node.plans.check_resumable(run)
            if asked.undo:
                await node.plans.decide_undo(run.id, skip=asked.undo == "skip")
            return await queries.find(node.ledger, run.id)

        return await self._start([each.setup for each in run.tools.values()], prepare)

    async def cancel(self, request: Request) -> Fields:
        run = await request.ledger.read(runs.visible_plan, request.viewer, request.subject)

        async def stop(node: Node) -> PlanRun:
            _check_may_take(node, run)
            await node.plans.stop(run.id, f"Cancelled by {request.viewer.principal}")
            return await queries.find(node.ledger, run.id)

        return await self._start([each.setup for each in run.tools.values()], stop)

    async def _start(
        self, servers: Collection[str], prepare: Callable[[Node], Awaitable[PlanRun]]
    ) -> Fields:
        started: asyncio.Future[PlanRun | Exception] = asyncio.get_running_loop().create_future()

        async def work() -> None:
            try:
                async with self._open_node(servers) as node:
                    started.set_result(run := await prepare(node))
                    await node.plans.attend(run, {}, None)
            except Exception as fault:
                if started.done():
                    raise
                started.set_result(fault)

        self._tasks.start(work())
        if isinstance(run := await asyncio.shield(started), Exception):
            raise run
        return {"run": run.id}


def _check_may_take(node: Node, run: PlanRun) -> None:
    if run.state in ENDED:
        raise Refused(f"This run has already ended: it is {run.state}")
    if not (node.mcp_server.merges or run.is_undo):
        raise Refused("This gateway wraps one server, and runs no plans. Use `onceward plan`")


async def _select(request: Request, asked: _Undo) -> tuple[list[Operation], set[str]]:
    names = [asked.id] if asked.id else []
    selection = Selection(names, asked.conversation, principal=request.viewer.confined_to)
    writes = await undoing.select(request.ledger, selection)
    return writes, await undoing.servers_of(request.ledger, writes)


def _shown(entry: undoing.Entry) -> Fields:
    """The arguments go as text, since a browser's parser would round their numbers."""
    fields = undoing.as_fields(entry)
    if call := fields["undo"]:
        call["arguments"] = one_line(encode(call["arguments"]).decode(), 2000)
    return fields


def _digest(entries: Preview) -> str:
    return hashlib.sha256(canonical(list(map(undoing.as_fields, entries)))).hexdigest()
