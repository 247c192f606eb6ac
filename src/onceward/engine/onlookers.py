"""Those who watch one run on this node, and what they hear while it lasts."""

import asyncio
from collections.abc import Sequence
from typing import Protocol

from onceward.core.text import masked, one_line
from onceward.engine.stint import Stint
from onceward.ledger.operations import transitions
from onceward.protocol import mcp
from onceward.protocol.jsonrpc import Answer
from onceward.protocol.rawjson import Fields, encode, plain, string

PROGRESS_SAVED_AFTER = 1.0  # A quick call ends before this, and so never pays for it.


class Watcher(Protocol):
    has_left: bool

    @property
    def session(self) -> str | None: ...

    @property
    def can_be_asked(self) -> bool: ...

    def wake(self) -> None: ...

    def restart_progress(self) -> None: ...

    def notify(self, method: str, params: Fields) -> None: ...

    async def ask(self, method: str, params: Fields) -> Answer | None: ...


class Onlookers:
    def __init__(self, stint: Stint, secrets: Sequence[str]) -> None:
        self.watchers: list[Watcher] = []
        self.progress: str | None = None  # The latest, in words.
        self.bookmark: Fields | None = None
        self.is_task = stint.operation.is_task  # Someone polls it, though nobody watches.
        self._stint, self._secrets = stint, secrets
        self._saving: asyncio.TimerHandle | None = None

    def wake(self) -> None:
        for watcher in self.watchers:
            watcher.wake()

    def notify(self, method: str, params: Fields) -> None:
        if method == mcp.PROGRESS:
            self._note_progress(one_line(masked(_in_words(params), self._secrets), 200))
        for watcher in self.watchers:
            watcher.notify(method, params)

    def say(self, message: str) -> None:
        """Tells what the call waits for, as progress so small that the server's can follow it."""
        if message != self.progress:
            self.restart_progress()
            self._note_progress(message)
            for watcher in self.watchers:
                watcher.notify(mcp.PROGRESS, {"progress": 0, "message": message})

    def restart_progress(self) -> None:
        self.progress = None
        for watcher in self.watchers:
            watcher.restart_progress()

    def note_bookmark(self, bookmark: Fields | None) -> None:
        if bookmark != self.bookmark:
            self.bookmark = bookmark
            self.save()
            self.wake()

    def _note_progress(self, words: str) -> None:
        self.progress = words
        if self._saving is None:
            self._saving = asyncio.get_running_loop().call_later(PROGRESS_SAVED_AFTER, self.save)

    def save(self) -> None:
        """Lets other nodes see the progress, and pick the attempt up."""
        self.forget()
        stint = self._stint
        resume = encode(self.bookmark).decode() if self.bookmark else None
        stint.ledger.defer(transitions.checkpoint, stint.id, stint.run, resume, self.progress)

    def forget(self) -> None:
        if self._saving:
            self._saving.cancel()
            self._saving = None


def _in_words(params: Fields) -> str:
    value, total = plain(params.get("progress")), plain(params.get("total"))
    count = str(value) if total is None else f"{value} of {total}"
    message = string(params.get("message"))
    return f"{count}: {message}" if message else count
