"""`onceward resolve`, `cancel`, `approve` and `deny`."""

from msgspec import DecodeError, Raw, json
from rich.text import Text

from onceward.cli.commands import show
from onceward.cli.exits import Exit, Failure
from onceward.cli.opening import actor, ledger_at
from onceward.cli.ui import output, screen, wording
from onceward.core import recovered
from onceward.core.operation import ACTIVE, ANSWERED, Operation, State
from onceward.engine import decisions
from onceward.ledger import Ledger
from onceward.ledger.reports import fields
from onceward.ledger.reports.reports import Report
from onceward.protocol import rawjson
from onceward.protocol.jsonrpc import MAX_DEPTH, Answer


async def resolve(
    location: str | None, part: str, done: bool, result: str | None, note: str, as_json: bool
) -> Exit:
    answer = None if result is None else _answer_in(result)
    async with ledger_at(location) as ledger:
        operation = await decisions.find(ledger, part)
        settled = await decisions.resolve(ledger, operation, done, actor(), note, answer)
        await _tell(ledger, settled, as_json)
    return Exit.OK


def _answer_in(text: str) -> Answer:
    """Its numbers are kept as they were typed."""
    try:
        data = text.encode()
        if rawjson.nests_deeper_than(data, MAX_DEPTH):
            raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
        return recovered.as_answer(json.decode(data, type=Raw))
    except (DecodeError, UnicodeError) as fault:
        raise Failure(f"--result is not JSON: {fault}", Exit.USAGE) from None
    except ValueError as fault:
        raise Failure(f"--result: {fault}", Exit.USAGE) from None


async def approve(location: str | None, part: str, yes: bool, note: str, as_json: bool) -> Exit:
    async with ledger_at(location) as ledger:
        operation = await decisions.find(ledger, part)
        decided = await decisions.approve(ledger, operation, yes, actor(), note)
        report = await _tell(ledger, decided, as_json)
    if yes and not as_json:
        show.draw_payload(report, "arguments")
    return Exit.OK


async def cancel(location: str | None, part: str, as_json: bool) -> Exit:
    async with ledger_at(location) as ledger:
        ended = await decisions.cancel(ledger, await decisions.find(ledger, part), actor())
        await _tell(ledger, ended, as_json)
    if ended.state in ACTIVE:
        raise Failure("The cancel is recorded, but the operation's node has not acted on it yet")
    if ended.state in ANSWERED:
        raise Failure("The server answered before it could be cancelled")
    return Exit.NEEDS_DECISION if ended.state is State.UNKNOWN else Exit.OK


async def _tell(ledger: Ledger, operation: Operation, as_json: bool) -> Report:
    """Prints the operation as the decision left it, though its node may have moved on."""
    stored, _, _ = await show.story(ledger, operation)
    report = Report(stored.position, operation, stored.payloads)
    if as_json:
        output.write_json(fields.of_report(report))
        return report
    name = wording.tool_name(operation)
    state, detail = screen.state(operation.state), screen.text(operation.detail)
    screen.draw(Text.assemble(screen.identity(operation), f" {name}: ", state, ". ", detail))
    if advice := show.next_step(operation):
        screen.draw(screen.text(advice, "yellow"))
    return report
