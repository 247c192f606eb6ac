"""The client, for code without an event loop."""

import os
import ssl
import threading
import weakref
from collections.abc import AsyncGenerator, Iterator, Mapping
from functools import partial
from typing import Any, Literal, Self

from onceward.concurrency import LoopThread
from onceward.packets.client import AsyncClient
from onceward.packets.double import Double
from onceward.packets.packet import Event, Packet


class _Running:
    """An `AsyncClient` in a thread of one process."""

    def __init__(self, client: AsyncClient) -> None:
        self.client, self.thread, self.pid = client, LoopThread(client.close), os.getpid()

    def close(self) -> None:
        if self.pid == os.getpid():
            self.thread.close()


class Client:
    """`AsyncClient`, with methods that block. Threads may share it, and it survives a fork."""

    def __init__(
        self,
        url: str | Double,
        *,
        source: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        token: str | None = None,
        retries: int = 4,
        connect_timeout: float = 5.0,
        read_timeout: float = 60.0,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self._new_client = partial(
            AsyncClient,
            url,
            source=source,
            metadata=metadata,
            token=token,
            retries=retries,
            connect_timeout=connect_timeout,
            read_timeout=read_timeout,
            tls=tls,
        )
        self._new_client()  # So that a wrong URL is raised here.
        self._started: _Running | None = None
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            if self._started:
                self._started = None
                self._stop()

    @property
    def _running(self) -> _Running:
        with self._lock:
            if self._started is None or self._started.pid != os.getpid():
                self._started = _Running(self._new_client())
                self._stop = weakref.finalize(self, self._started.close)
            return self._started

    def call(
        self,
        endpoint: str,
        payload: Mapping[str, Any],
        *,
        context_id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        trace_context: Mapping[str, str] | None = None,
    ) -> Packet:
        running = self._running
        return running.thread.run(
            running.client.call(
                endpoint,
                payload,
                context_id=context_id,
                metadata=metadata,
                trace_context=trace_context,
            )
        )

    def stream(
        self,
        endpoint: str,
        payload: Mapping[str, Any],
        *,
        context_id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        trace_context: Mapping[str, str] | None = None,
    ) -> Iterator[Event]:
        running = self._running
        events = running.client.stream(
            endpoint, payload, context_id=context_id, metadata=metadata, trace_context=trace_context
        )
        # When `events` is dropped, its loop closes it.
        while event := running.thread.run(_next(events)):
            yield event

    def schema(self, endpoint: str, side: Literal["input", "output"]) -> dict[str, Any]:
        running = self._running
        return running.thread.run(running.client.schema(endpoint, side))


async def _next(events: AsyncGenerator[Event, None]) -> Event | None:
    return await anext(events, None)
