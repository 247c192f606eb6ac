"""Those who watch one run on this node, and what they hear while it lasts."""

import asyncio
from typing import Protocol

from onceward.core.text import one_line
from onceward.engine.stint import Stint
from onceward.ledger import transitions
from onceward.protocol import mcp
from onceward.protocol.jsonrpc import Answer
from onceward.protocol.rawjson import Fields, encode, plain, string

NUDGE = 1e-6
CHECKPOINT_AFTER = 0.05


class Watcher(Protocol):
    has_left: bool

    @property
    def can_be_asked(self) -> bool: ...

    def wake(self) -> None: ...

    def notify(self, method: str, params: Fields) -> None: ...

    async def ask(self, method: str, params: Fields) -> Answer: ...


class Onlookers:
    def __init__(self, stint: Stint) -> None:
        self.watchers: list[Watcher] = []
        self.progress: str | None = None  # The latest, in words.
        self.bookmark: Fields | None = None
        self.is_task = stint.operation.is_task  # Someone polls it, though nobody watches.
        self._stint = stint
        self._highest: float | None = None
        self._floor: float | None = None
        self._checkpoint: asyncio.TimerHandle | None = None

    def wake(self) -> None:
        for watcher in self.watchers:
            watcher.wake()

    def notify(self, method: str, params: Fields) -> None:
        if method == mcp.PROGRESS:
            params = self._note_progress(params)
        for watcher in self.watchers:
            watcher.notify(method, params)

    def say(self, message: str) -> None:
        """Tells what the call waits for, as progress so small that the server's can follow it."""
        if message != self.progress:
            self.begin_attempt()
            self.notify(mcp.PROGRESS, {"progress": 0, "message": message})
            self.progress = message

    def begin_attempt(self) -> None:
        """A new attempt counts from the start again, but progress must keep rising."""
        self._floor, self.progress = self._highest, None

    def _note_progress(self, params: Fields) -> Fields:
        value, total = plain(params.get("progress")), plain(params.get("total"))
        if type(value) not in (int, float):
            return params
        count = f"{value} of {total}" if type(total) in (int, float) else str(value)
        message = string(params.get("message"))
        self.progress = one_line(f"{count}: {message}" if message else count, 200)
        self._save_soon(1)
        if self._floor is not None and value <= self._floor:
            value = self._floor = self._floor + max(NUDGE, abs(self._floor) * NUDGE**2)
            params = {**params, "progress": value}
        self._highest = value
        return params

    def note_bookmark(self, bookmark: Fields | None) -> None:
        if bookmark != self.bookmark:
            self.bookmark = bookmark
            self._save_soon(CHECKPOINT_AFTER if bookmark and "cursor" in bookmark else 0)
            self.wake()

    def _save_soon(self, delay: float) -> None:
        """A quick call ends before this is due, and so never pays for it."""
        loop = asyncio.get_running_loop()
        if not delay:
            self.save()
        elif self._checkpoint is None or self._checkpoint.when() > loop.time() + delay:
            self.forget()
            self._checkpoint = loop.call_later(delay, self.save)

    def save(self) -> None:
        self.forget()
        stint = self._stint
        resume = encode(self.bookmark).decode() if self.bookmark else None
        stint.ledger.later(transitions.checkpoint, stint.id, stint.run, resume, self.progress)

    def forget(self) -> None:
        if self._checkpoint:
            self._checkpoint.cancel()
            self._checkpoint = None
