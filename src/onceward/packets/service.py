"""Turns functions into routes that speak context packets."""

import inspect
import os
import re
from collections.abc import Callable
from typing import Any, Literal, TypeVar

from onceward.core import contract
from onceward.core.operation import Effect
from onceward.packets.endpoint import Endpoint
from onceward.packets.frameworks import framework_of
from onceward.packets.shapes import Schema, shape_of
from onceward.protocol.rawjson import encode

F = TypeVar("F", bound=Callable[..., Any])


class Service:
    """Publishes /healthz and /schemas/ on a Flask or FastAPI app. An app has one service.

    It keeps no ledger: a packet that comes twice runs twice. Put the gateway in front of it.
    """

    def __init__(
        self,
        app: Any,
        name: str,
        *,
        source: str | None = None,
        is_healthy: Callable[[], bool] = lambda: True,
        max_payload: int = contract.MAX_PAYLOAD,
    ) -> None:
        self._framework, self._name = framework_of(app), _checked(name)
        self._source = source or os.environ.get("MCP_SOURCE") or name
        self._is_healthy, self._max_payload = is_healthy, max_payload
        self._endpoints: dict[str, Endpoint] = {}
        self._framework.get("/healthz", self._health, {})
        self._framework.get(contract.INDEX, self._index, {})

    def route(
        self,
        name: str,
        *,
        input: Any,
        output: Any,
        effect: Literal["read", "idempotent", "write"] = "write",
    ) -> Callable[[F], F]:
        """Serves a function of the payload and the `Packet` at POST /v1/SERVICE/NAME.

        `input` and `output` are each a Pydantic model, a JSON Schema, or the path of one.
        """
        if _checked(name) in self._endpoints:
            raise ValueError(f"The service already has a route named {name}")

        def decorate(function: F) -> F:
            endpoint = self._endpoints[name] = Endpoint(
                name=f"{self._name}/{name}",
                description=inspect.getdoc(function) or "",
                effect=Effect(effect),
                input=shape_of(input, "input"),
                output=shape_of(output, "output"),
                source=self._source,
                max_payload=self._max_payload,
            )
            self._framework.post(f"/v1/{endpoint.name}", endpoint, function)
            self._publish(name, "input", endpoint.input, effect)
            self._publish(name, "output", endpoint.output, effect)
            return function

        return decorate

    def _publish(self, name: str, side: str, shape: Schema, effect: str) -> None:
        path = f"/schemas/{contract.schema_name(self._name, name, side)}"
        headers = {} if effect == Effect.WRITE else {contract.RESEND_HEADER: "safe"}
        self._framework.get(path, lambda: (200, bytes(shape.schema)), headers)

    def _health(self) -> tuple[int, bytes]:
        if self._is_healthy():
            return 200, encode({"status": "ok", "mcp_compatible": True})
        return 503, encode({"status": "unhealthy", "mcp_compatible": False})

    def _index(self) -> tuple[int, bytes]:
        entries = [
            {"name": each.name, "description": each.description, "effect": each.effect}
            for each in self._endpoints.values()
        ]
        return 200, encode({"endpoints": entries})


def _checked(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", name):
        raise ValueError(f"{name!r} cannot be a name: use up to 64 letters, digits, _, . and -")
    return name
