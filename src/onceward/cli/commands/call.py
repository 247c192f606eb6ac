"""`onceward call`."""

import os
import signal
import sys
from pathlib import Path

from onceward.cli.client import as_failure, connected, handling_signals
from onceward.cli.exits import Exit, Failure
from onceward.cli.ui import output, wording
from onceward.cli.ui.progress import Progress
from onceward.config.loading import load_servers
from onceward.core.operation import ACTIVE, ANSWERED, State
from onceward.core.text import one_line, printable
from onceward.engine import Engine, Outcome
from onceward.front.mcp.session import RequestContext
from onceward.ledger.operations import records
from onceward.library import arguments
from onceward.library.client import Reply
from onceward.library.errors import OncewardError, ToolError
from onceward.protocol.jsonrpc import Answer
from onceward.protocol.rawjson import encode
from onceward.upstream import trace


async def call(
    file: Path | None,
    location: str | None,
    tool: str,
    given: str,
    key: str | None,
    as_json: bool,
    traced: bool = False,
) -> Exit:
    if traced:
        trace.switch_on(load_servers(file))
    try:
        await _call(file, location, tool, given, key, as_json)
    except ToolError as fault:
        if fault.result:  # It has been printed.
            return Exit.FAILURE
        raise Failure(one_line(str(fault), 2000)) from None
    except OncewardError as fault:
        raise as_failure(fault) from None
    return Exit.OK


async def _call(
    file: Path | None, location: str | None, tool: str, given: str, key: str | None, as_json: bool
) -> None:
    """Ctrl-C cancels the call, and its answer counts as delivered only once it is printed."""
    data = sys.stdin.buffer.read() if given == "-" and sys.stdin else os.fsencode(given)
    checked, progress = arguments.from_json(data), Progress()
    meta = {"progressToken": "call"} | ({} if key is None else {"onceward/key": key})
    async with connected(file, location, "call") as client:
        reply = Reply(client, progress.show)
        context = client.request(tool, checked, meta, reply)
        if trace.is_on:
            asked = {"name": tool, "arguments": checked, "_meta": meta}
            trace.message(trace.CLIENT, trace.RECEIVED, encode(asked))
        # Ctrl-C is a person's cancel. SIGTERM is a timeout, which lets a sent write finish.
        with handling_signals(lambda number: context.cancel(timed_out=number == signal.SIGTERM)):
            answer = await client.front.answer(context)
        progress.clear()
        if answer is None:
            raise await _after_cancel(client.engine, reply.operation_id)
        if trace.is_on:
            trace.message(trace.CLIENT, trace.SENT, encode(answer.body))
        _deliver(context, answer, reply.outcome, as_json)
    reply.result(answer)


async def _after_cancel(engine: Engine, operation_id: str | None) -> Failure:
    operation = None
    await engine.drain()
    if operation_id:
        # Read through `commit`, so that it sees the cancel that was just queued.
        operation = await engine.ledger.commit(records.get, operation_id)
    if operation is None or operation.state is State.ABORTED:
        return Failure("Cancelled. It had no effect")
    short = wording.short(operation.id)
    if operation.state in ACTIVE:
        return Failure(f"Stopped waiting, but it is still {operation.state}: onceward show {short}")
    if operation.state in ANSWERED:
        return Failure(f"Too late to cancel: it {operation.state}. See onceward show {short}")
    advice = wording.how_to_resolve(operation.id)
    return Failure(f"Cancelled, but it may have happened. {advice}", Exit.NEEDS_DECISION)


def _deliver(
    context: RequestContext, answer: Answer, outcome: Outcome | None, as_json: bool
) -> None:
    """An answer that could not be printed stays owed, and the same call again gets it."""
    is_printed = False
    try:
        if as_json:
            output.write_json({"error": answer.body} if answer.is_error else answer.body)
        elif not (answer.is_error or (outcome and outcome.code)):
            text = printable(wording.result_text(answer.body).replace("\r\n", "\n"))
            output.write(text if text.endswith("\n") or not text else f"{text}\n")
        is_printed = True
    except output.ReaderLeft:
        raise Failure("The answer could not be printed: the output is closed") from None
    finally:
        context.written(is_printed)
