"""Serves another ASGI application under a prefix, with the gateway's limits on a request."""

from collections.abc import Awaitable, Callable
from functools import cached_property

from onceward.front.http.exchange import Asgi, HttpError, HttpExchange, Receive, Send
from onceward.protocol.framing import Oversized

Application = Callable[[Asgi, Receive, Send], Awaitable[None]]

MAX_BODY = 1 << 16


class Mount:
    """`load` is called at the first request, so an application that nobody visits costs nothing."""

    def __init__(self, load: Callable[[], Application]) -> None:
        self._load = load

    @cached_property
    def _application(self) -> Application:
        return self._load()

    async def __call__(self, exchange: HttpExchange) -> None:
        if isinstance(body := await exchange.body(MAX_BODY), Oversized):
            raise HttpError(413, f"A request here may have {MAX_BODY // 1024} KiB")

        async def receive() -> Asgi:
            return {"type": "http.request", "body": body, "more_body": False}

        async def send(event: Asgi) -> None:
            if "status" in event:
                return await exchange.put((event["status"], list(event["headers"])), b"", False)
            await exchange.write(event.get("body", b""))
            return None if event.get("more_body") else await exchange.end_stream()

        headers = [(n.encode("latin-1"), v.encode()) for n, v in exchange.headers.items()]
        scope = {"type": "http", "method": exchange.verb, "path": exchange.path, "headers": headers}
        await self._application({**scope, "query_string": exchange.query}, receive, send)
