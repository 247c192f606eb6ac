"""Bytes on their way to a reader who may not read until it has sent everything."""

import asyncio
import tempfile

IN_MEMORY = 1 << 20
LIMIT = 1 << 30  # For all spools together.
PIECE = 1 << 16


class Spool:
    """Most HTTP clients write a whole request before they read. Waiting for them would deadlock."""

    def __init__(self, spools: set["Spool"]) -> None:
        self._spools = spools
        spools.add(self)
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY)  # noqa: SIM115 - `discard` closes it.
        self._written = self._read = 0
        self._is_ended = False
        self._has_data, self._is_empty = asyncio.Event(), asyncio.Event()

    @property
    def is_full(self) -> bool:
        """The limit is shared, but it never blocks a spool whose reader keeps up."""
        return self._written > IN_MEMORY and sum(each._written for each in self._spools) > LIMIT

    async def put(self, data: bytes) -> None:
        while self.is_full:
            self._is_empty.clear()
            await self._is_empty.wait()
        self._file.seek(self._written)
        self._written += self._file.write(data)
        self._has_data.set()

    def end(self) -> None:
        self._is_ended = True
        self._has_data.set()

    async def take(self) -> bytes:
        """Nothing, once it has ended and is empty."""
        while not (self._written or self._is_ended):
            self._has_data.clear()
            await self._has_data.wait()
        self._file.seek(self._read)
        data = self._file.read(min(PIECE, self._written - self._read))
        self._read += len(data)
        if self._read == self._written:
            self._read = self._written = 0
            self._file.truncate(0)
            self._is_empty.set()
        return data

    def discard(self) -> None:
        self._spools.remove(self)
        self._file.close()
