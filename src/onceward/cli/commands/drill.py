"""`onceward drill`."""

import logging
import os
from pathlib import Path

from rich.text import Text

from onceward import config
from onceward.cli import wrapped
from onceward.cli.client import as_failure
from onceward.cli.commands import undo
from onceward.cli.exits import Exit, Failure
from onceward.cli.logs import log_to_stderr
from onceward.cli.ui import output, screen, wording
from onceward.cli.ui.asking import agrees
from onceward.core.operation import Effect, Operation, State
from onceward.core.policy import Check
from onceward.core.text import one_line
from onceward.doctor import rules
from onceward.engine import Call, drills
from onceward.engine.drills import Sighting
from onceward.engine.results import summary
from onceward.engine.rules import Undecided
from onceward.ledger.reports import reports
from onceward.library import arguments
from onceward.library.client import LocalClient, open_client
from onceward.library.errors import UsageError
from onceward.library.functions import calling
from onceward.plans import undoing
from onceward.plans.undoing import Verdict
from onceward.protocol.jsonrpc import RpcError

SOURCE = "drill"
_WRONG_EFFECTS = ("rule_writes", "undo_reads")  # With these, it would not be one write, undone.
_STYLES = {"ok": "green", "note": "dim", "warning": "yellow", "wrong": "bold red"}


async def drill(file: Path | None, location: str | None, tool: str, given: str, yes: bool) -> Exit:
    log_to_stderr(logging.WARNING)
    settings = wrapped.with_every_server(file)
    async with open_client(settings, config.ledger_location(location), SOURCE) as client:
        call = await _call(client, tool, given)
        name = f"{call.backend.name}/{call.tool}"
        then = "It is then undone" if call.policy.undo else "It has no `undo` rule, so it stays"
        screen.draw(screen.text(f"This makes one real write, with {name}. {then}."), wrap=False)
        if not (yes or agrees("Go on?")):
            raise Failure("Nothing was written")
        return await _Drill(client, call).run()


async def _call(client: LocalClient, tool: str, given: str) -> Call:
    origin = client.session.origin
    try:
        checked = arguments.from_json(os.fsencode(given))
        backend, name = await client.front.router.find_tool(tool, origin)
    except UsageError as fault:
        raise as_failure(fault) from None
    except RpcError as fault:
        hint = "A wrapped server's tool is named SERVER__TOOL"
        raise Failure(f"{fault.answer.error_message}. {hint}", Exit.USAGE) from None
    policy = backend.policy(name)
    if backend.effect(name, backend.server.connection(origin).listed(name)) is Effect.READ:
        raise Failure(f"{tool} is a read, so it needs no rule", Exit.USAGE)
    if not (policy.reconcile or policy.undo):
        raise Failure(f"{tool} has neither a `reconcile` nor an `undo` rule to try")
    catalog = backend.server.connection(origin).catalog
    for finding in rules.judge(backend, catalog.tools if catalog else {}):
        if finding.code in _WRONG_EFFECTS and name in finding.tools:
            raise Failure(f"Nothing was written. {finding.cause}. {finding.fix}")
    params, key = {"name": name, "arguments": checked}, f"drill/{client.ledger.world.uuid()}"
    return Call(backend, name, params, origin, key=key, source=SOURCE)


class _Drill:
    def __init__(self, client: LocalClient, call: Call) -> None:
        self._client, self._ledger, self._call = client, client.ledger, call
        self._is_wrong = False

    async def run(self) -> Exit:
        check = self._call.policy.reconcile
        if check:
            await self._look_first(check)
        if self._is_wrong:
            raise Failure("Nothing was written")
        write = await self._write()
        try:
            if check:
                await self._look_after(check, write)
        except Undecided as fault:
            self._say("wrong", f"After the write, the rule cannot be evaluated: {fault}")
        if self._call.policy.undo:
            await self._undo(write)
        return Exit.FAILURE if self._is_wrong else Exit.OK

    async def _look_first(self, check: Check) -> None:
        try:
            if await drills.says_done_of_another(self._call, check, self._ledger):
                cause = "Either it is wrong, or such a write has happened: try other arguments"
                self._say("wrong", f'Before the write, the rule already says "done". {cause}')
            else:
                self._say("ok", 'Before the write, the rule says "not done"')
        except Undecided as fault:
            self._say("wrong", f"The rule cannot be evaluated: {fault}")

    async def _write(self) -> Operation:
        outcome = await calling.make(self._client.engine, self._call)
        write, short = outcome.operation, wording.short(outcome.operation.id)
        if write.state is State.UNKNOWN:
            advice = wording.how_to_resolve(write.id)
            raise Failure(f"The write's answer was really lost. {advice}", Exit.NEEDS_DECISION)
        if write.state is not State.SUCCEEDED:
            said = summary(outcome) if outcome.code else f"See: onceward show {short}"
            raise Failure(f"The write {write.state}, so no rule was tried. {one_line(said, 1000)}")
        self._say("ok", f"Operation {short} made the write. The rule is not shown its answer")
        return write

    async def _look_after(self, check: Check, write: Operation) -> None:
        _, attempts = await self._ledger.read(reports.history, write.id)
        sent_at = attempts[-1].began_at
        sighting = await drills.watch(self._call, check, write, sent_at, self._ledger)
        if sighting.seen is None:
            cause = "A lost answer would lead to a second write"
            waited = wording.duration(sighting.seen_at)
            return self._say("wrong", f'After {waited}, the rule still says "not done". {cause}')
        self._say("ok", 'After the write, the rule says "done"')
        self._tell_timing(check, sighting)
        if answer := drills.recover(check, sighting.seen):
            self._say("ok", f"It recovers the result: {one_line(output.json_text(answer.body))}")
        else:
            only = "a caller would hear that it happened, but not the lost answer"
            self._say("note", f"The rule sets no `result` key, so {only}")
        if await drills.says_done_of_another(self._call, check, self._ledger):
            cure = "If the server stores an id with a write, give it `operation.id` and ask for it"
            self._say("warning", f"It cannot tell this write from an equal one. {cure}")
        return None

    def _tell_timing(self, check: Check, sighting: Sighting) -> None:
        settle = wording.duration(check.settle) if check.settle else "not set"
        said = f"The effect showed within {wording.duration(sighting.seen_at)}. "
        said += f"The rule's `settle`, the time that it allows for that, is {settle}"
        if sighting.missed_at is not None and sighting.missed_at >= (check.settle or 0):
            self._say("wrong", f'{said}, so the rule would have said "not done" too soon')
        else:
            self._say("ok", said)

    async def _undo(self, write: Operation) -> None:
        entries = await undoing.preview(self._ledger, self._client.engine.backends, [write])
        if undoing.has_work(entries):
            entries = await undo.run(self._client.node, entries)
        (entry,) = entries
        is_right = entry.verdict in (Verdict.UNDONE, Verdict.NOTHING)
        said = f"Undo: {entry.verdict}. {wording.with_short_ids(entry.reason)}"
        self._say(
            "ok" if is_right else "wrong", said if is_right else f"{said}. The write may stand"
        )

    def _say(self, level: str, words: str) -> None:
        self._is_wrong |= level == "wrong"
        screen.draw(Text.assemble((f"  {level:9}", _STYLES[level]), screen.text(words)), wrap=False)
