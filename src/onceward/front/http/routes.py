"""The table of routes. Each is closed unless it says that it is public."""

from collections.abc import Callable, Iterator

from msgspec import Struct

from onceward.front.http.exchange import HttpError, HttpExchange, Rest


def as_json_rpc(exchange: HttpExchange, fault: HttpError) -> bytes:
    return fault.body


class Route(Struct, frozen=True):
    """`handle` finds who calls in `exchange.caller`, and refuses by raising HttpError."""

    handle: Callable[[HttpExchange], Rest]
    is_public: bool = False  # No token is asked for, and so there is no `exchange.caller`.
    takes_any_host: bool = False  # Probes ask by a replica's own address.
    takes_websocket: bool = False
    # The JSON body of any refusal here, a 401 or 403 too. It may add response headers.
    refusal: Callable[[HttpExchange, HttpError], bytes] = as_json_rpc
    resource: str = "/mcp"  # The path of the OAuth resource that it is a part of.


class Routes:
    """An exact path goes first, then the longest prefix. A trailing slash makes no difference."""

    def __init__(self) -> None:
        self._exact: dict[str, Route] = {}
        self._prefixes: dict[str, Route] = {"": Route(_nothing)}

    def add(self, path: str, route: Route) -> None:
        self._exact[path] = route

    def remove(self, path: str) -> None:
        self._exact.pop(path, None)

    def add_prefix(self, prefix: str, route: Route) -> None:
        """`/v1` covers `/v1` and `/v1/calls`, but not `/v10`."""
        self._prefixes[prefix.removesuffix("/")] = route

    def find(self, path: str) -> Route:
        if route := self._exact.get(path.removesuffix("/")):
            return route
        covering = (prefix for prefix in self._prefixes if f"{path}/".startswith(f"{prefix}/"))
        return self._prefixes[max(covering, key=len, default="")]

    def __iter__(self) -> Iterator[tuple[str, Route]]:
        """Every route with its path. That of a prefix ends in a slash."""
        yield from self._exact.items()
        yield from ((f"{prefix}/", route) for prefix, route in self._prefixes.items())


async def _nothing(exchange: HttpExchange) -> None:
    raise HttpError(404, "There is nothing at this path. MCP is served at /mcp")
