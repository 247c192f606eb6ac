"""`onceward call`."""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

from msgspec import Raw

from onceward.cli import output, wording
from onceward.cli.client import Client, connected
from onceward.cli.exits import Exit, Failure
from onceward.cli.progress import Progress
from onceward.core.operation import ACTIVE, ANSWERED, Code, State
from onceward.core.text import one_line, printable
from onceward.engine.results import OPERATION
from onceward.front.session import Inbound
from onceward.ledger import records
from onceward.protocol import jsonrpc, rawjson
from onceward.protocol.jsonrpc import Answer
from onceward.protocol.rawjson import members, plain, string


async def call(
    file: Path | None, location: str | None, tool: str, given: str, key: str | None, as_json: bool
) -> Exit:
    meta = {"progressToken": "call"} | ({} if key is None else {"onceward/key": key})
    params = {"name": tool, "arguments": _read_arguments(given), "_meta": meta}
    async with connected(file, location, "call") as client:
        limit = client.gateway.engine.settings.max_message
        if len(rawjson.encode(params)) > limit:
            raise Failure(f"The call is larger than {limit} bytes (max_message)", Exit.USAGE)
        inbound, progress = client.request("tools/call", params), Progress()
        client.on_progress = progress.show
        with _cancelled_by_signals(inbound):
            answer = await client.gateway.answer(inbound)
        progress.clear()
        if answer is None:
            raise await _after_cancel(client)
        _deliver(inbound, answer, as_json)
        return _judge(answer, was_admitted=client.operation_id is not None)


def _read_arguments(given: str) -> Raw:
    data = sys.stdin.buffer.read() if given == "-" and sys.stdin else os.fsencode(given)
    if rawjson.nests_deeper_than(data, jsonrpc.MAX_DEPTH - 2):  # The request adds two levels.
        raise Failure(f"The call is nested deeper than {jsonrpc.MAX_DEPTH} levels", Exit.USAGE)
    try:
        data = data.decode("utf-8-sig").strip().encode()
        is_object = isinstance(rawjson.split(data), dict)
    except ValueError as fault:
        raise Failure(f"The arguments are not JSON: {fault}", Exit.USAGE) from None
    if not is_object:
        raise Failure("""The arguments must be a JSON object, such as '{"a": 1}'""", Exit.USAGE)
    return Raw(data)


@contextlib.contextmanager
def _cancelled_by_signals(inbound: Inbound) -> Iterator[None]:
    """Ctrl-C is a person's cancel. SIGTERM is a timeout, which lets a sent write finish."""
    loop, numbers = asyncio.get_running_loop(), (signal.SIGINT, signal.SIGTERM)

    def on_signal(number: int, _frame: object) -> None:
        loop.call_soon_threadsafe(lambda: inbound.cancel(timed_out=number == signal.SIGTERM))

    for number in numbers:
        signal.signal(number, on_signal)
    try:
        yield
    finally:
        for number in numbers:  # A second one ends the process at once.
            signal.signal(number, signal.SIG_DFL)


async def _after_cancel(client: Client) -> Failure:
    engine, operation = client.gateway.engine, None
    await engine.drain()
    if client.operation_id:
        # As a change, it queues behind the cancel itself.
        operation = await engine.ledger.write(records.get, client.operation_id)
    if operation is None or operation.state is State.ABORTED:
        return Failure("Cancelled. It had no effect")
    short = wording.short(operation.id)
    if operation.state in ACTIVE:
        return Failure(f"Stopped waiting, but it is still {operation.state}: onceward show {short}")
    if operation.state in ANSWERED:
        return Failure(f"Too late to cancel: it {operation.state}. See onceward show {short}")
    advice = wording.how_to_resolve(operation.id)
    return Failure(f"Cancelled, but it may have happened. {advice}", Exit.NEEDS_DECISION)


def _deliver(inbound: Inbound, answer: Answer, as_json: bool) -> None:
    """An answer that could not be printed stays owed, and the same call again gets it."""
    is_printed = False
    try:
        if as_json:
            output.write_json({"error": answer.body} if answer.is_error else answer.body)
        elif not (answer.is_error or _tag(answer, "code")):
            text = printable(wording.result_text(answer.body).replace("\r\n", "\n"))
            output.write(text if text.endswith("\n") or not text else f"{text}\n")
        is_printed = True
    except output.ReaderLeft:
        raise Failure("The answer could not be printed: the output is closed") from None
    finally:
        inbound.written(is_printed)


def _judge(answer: Answer, *, was_admitted: bool) -> Exit:
    if answer.is_error:
        if answer.error_code == jsonrpc.INVALID_PARAMS and not was_admitted:
            raise Failure(one_line(answer.error_message), Exit.USAGE)
        raise Failure(one_line(wording.error_text(answer.body), 2000))
    code, said = _tag(answer, "code"), wording.result_text(answer.body)
    if code is None:
        return Exit.OK if _tag(answer, "state") == State.SUCCEEDED else Exit.FAILURE
    if code == Code.OUTCOME_UNKNOWN and (operation_id := _tag(answer, "id")):
        what = said.partition(f" Operation {operation_id}.")[0]  # The rest is advice for a model.
        raise Failure(f"{what} {wording.how_to_resolve(operation_id)}", Exit.NEEDS_DECISION)
    if code == Code.RESOURCE_IN_DOUBT:
        raise Failure(said, Exit.NEEDS_DECISION)
    raise Failure(said, Exit.USAGE if code == Code.INVALID_ARGUMENTS else Exit.FAILURE)


def _tag(answer: Answer, name: str) -> str | None:
    tag = plain(members(members(answer.body.get("_meta")).get(OPERATION)))
    return string(tag.get(name))
