"""The MCP endpoints: the gateway's own at the root, and each server's under /servers/NAME."""

from collections.abc import Iterator

from onceward.front.http.endpoint import Endpoint
from onceward.front.http.routes import Route, Routes
from onceward.front.mcp.server import McpServer


class Endpoints:
    def __init__(self, mcp_server: McpServer, routes: Routes) -> None:
        self._engine, self._routes = mcp_server.engine, routes
        self._by_base: dict[str, Endpoint] = {}
        self._open("", mcp_server)
        self.follow_servers()

    def __iter__(self) -> Iterator[Endpoint]:
        return iter(self._by_base.values())

    def follow_servers(self) -> None:
        """The endpoint of a server that was removed stays without routes, to finish its calls."""
        backends = {f"/servers/{name}": backend for name, backend in self._engine.backends.items()}
        for base in self._by_base.keys() - backends.keys() - {""}:
            for path in _routes_of(self._by_base[base]):
                self._routes.remove(path)
        for base, backend in backends.items():
            if endpoint := self._by_base.get(base):
                endpoint.mcp_server.reconfigure([backend])
                self._route(endpoint)
            else:
                self._open(base, McpServer(self._engine, [backend], merges=False))

    def _open(self, base: str, mcp_server: McpServer) -> None:
        endpoint = self._by_base[base] = Endpoint(mcp_server, base)
        mcp_server.helpers.start(endpoint.sessions.expire_for_ever())
        self._route(endpoint)

    def _route(self, endpoint: Endpoint) -> None:
        for path, route in _routes_of(endpoint).items():
            self._routes.add(path, route)


def _routes_of(endpoint: Endpoint) -> dict[str, Route]:
    base = endpoint.base
    return {
        f"{base}/mcp": Route(endpoint.streamable, resource=f"{base}/mcp"),
        f"{base}/sse": Route(endpoint.sse, resource=f"{base}/sse"),
        f"{base}/messages": Route(endpoint.messages, resource=f"{base}/sse"),
    }
