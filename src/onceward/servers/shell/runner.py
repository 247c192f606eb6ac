"""The `run` tool: runs a command unless it has a receipt, and says what happened."""

import logging
import os
import secrets
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

import anyio
from anyio.to_thread import run_sync

from onceward.config.secrets import credentials_in, find_secrets
from onceward.servers.shell import receipts
from onceward.servers.shell.launch import Launcher
from onceward.servers.shell.live import Live
from onceward.servers.shell.output import Capture, Ends, Outputs
from onceward.servers.shell.process import Process
from onceward.servers.shell.receipts import Receipt, sync_folder
from onceward.servers.shell.shapes import STREAMS, Outcome, Ran, Refusal, Run, Stream

_log = logging.getLogger(__name__)

_PRUNE_AFTER = 16 * 1024 * 1024  # Bytes of new output.
_RECEIPT_SIZE = 4096  # On disk.
_NOTES = {
    "timed_out": "The command passed its timeout, and its processes were ended.",
    "cut_off": "The command was cut off, and may have done none, some or all of its work. "
    "Check before you run it again, which takes a new request_id.",
}


class Runner:
    def __init__(self, launcher: Launcher, state: Path) -> None:
        self._launcher = launcher
        self._receipts = state / "receipts"
        self._receipts.mkdir(mode=0o700, exist_ok=True)
        for folder in (state, state.parent):
            sync_folder(folder)
        self.outputs = Outputs(state / "outputs")
        self._unpruned = 0

    def prune(self) -> None:
        self._unpruned = 0
        self.outputs.prune()
        receipts.prune(self._receipts)

    async def run(self, request: Run, live: Live) -> Ran:
        if request.request_id is None:
            return await self._execute(request, live, None)
        try:
            receipt = Receipt(self._receipts, request.request_id, request.fingerprint())
        except OSError as fault:
            raise Refusal(f"the receipt cannot be opened: {fault}") from None
        with closing(receipt):
            while not receipt.try_lock():
                live.is_waiting = receipt.has_begun()
                await anyio.sleep(0.05)
            live.is_waiting = False
            if receipt.has_begun():
                return await run_sync(self._replay, receipt)
            return await self._execute(request, live, receipt)

    async def _execute(self, request: Run, live: Live, receipt: Receipt | None) -> Ran:
        launch = self._launcher.prepare(request)
        output_id = receipt.name if receipt else secrets.token_hex(16)
        credentials = credentials_in({**os.environ, **request.env}).values()
        hidden = [os.fsencode(each) for each in find_secrets(values=credentials)]
        captures = {stream: self.outputs.capture(output_id, stream, hidden) for stream in STREAMS}

        def on_output(stream: Stream, data: bytes) -> None:
            captures[stream].add(data)
            live.add(stream, data)

        process = Process(launch, on_output)
        if receipt:
            await run_sync(_begin, receipt)
        try:
            locks = [receipt.descriptor] if receipt else []
            await process.run(request.stdin.encode(), request.timeout, locks)
        finally:
            with anyio.CancelScope(shield=True):
                ran = await run_sync(self._record, process, captures, output_id, receipt)
        return ran

    def _record(
        self,
        process: Process,
        captures: Mapping[Stream, Capture],
        output_id: str,
        receipt: Receipt | None,
    ) -> Ran:
        for capture in captures.values():
            capture.close()
        outcome = Outcome(
            status=process.status,
            exit_code=process.exit_code,
            duration=process.duration,
            stdout_bytes=captures["stdout"].size,
            stderr_bytes=captures["stderr"].size,
        )
        ran = _result(outcome, [captures[stream].ends() for stream in STREAMS], output_id)
        if receipt and not process.has_started:
            receipt.withdraw()
        elif receipt:
            try:
                receipt.finish(outcome)
            except OSError as fault:  # This caller can still be told. A repeat reads "cut off".
                _log.warning("The end of a command could not be put on its receipt: %s", fault)
        elif not ran.output_id:
            self.outputs.discard(output_id)
        self._unpruned += outcome.stdout_bytes + outcome.stderr_bytes + _RECEIPT_SIZE
        if self._unpruned > _PRUNE_AFTER:
            self.prune()
        return ran

    def _replay(self, receipt: Receipt) -> Ran:
        stdout, stderr = (self.outputs.ends(receipt.name, stream) for stream in STREAMS)
        outcome = receipt.outcome() or Outcome(
            status="cut_off",
            exit_code=None,
            duration=None,
            stdout_bytes=stdout.size,
            stderr_bytes=stderr.size,
        )
        return _result(outcome, [stdout, stderr], receipt.name, replayed=True)


def _begin(receipt: Receipt) -> None:
    try:
        receipt.begin()
    except OSError as fault:
        raise Refusal(f"the receipt cannot be written, so nothing was run: {fault}") from None


def _result(outcome: Outcome, ends: list[Ends], output_id: str, replayed: bool = False) -> Ran:
    stdout, stderr = ends
    is_whole = stdout.is_whole and stderr.is_whole
    notes = [_NOTES[outcome.status]] if outcome.status in _NOTES else []
    if (stdout.size, stderr.size) != (outcome.stdout_bytes, outcome.stderr_bytes):
        notes.append("Its output is no longer kept in full.")
    if not is_whole:
        notes.append("`read_output` gives the output that is left out.")
    return Ran(
        **outcome.model_dump(),
        stdout=stdout.text(),
        stderr=stderr.text(),
        output_id=None if is_whole else output_id,
        replayed=replayed,
        note=" ".join(notes) or None,
    )
