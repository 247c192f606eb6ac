"""Turns functions into Flask or FastAPI routes that speak context packets."""

import contextlib
import inspect
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, TypeVar

from msgspec import Struct

from onceward.core import contract, envelope
from onceward.core.contract import Refusal
from onceward.core.envelope import Envelope
from onceward.core.operation import Effect
from onceward.packets.packet import Packet, answer, opened
from onceward.packets.shapes import Schema, shape_of
from onceward.protocol.rawjson import encode

log = logging.getLogger("onceward.packets")


class Endpoint(Struct, frozen=True):
    name: str  # "service/route"
    description: str
    effect: str
    input: Schema
    output: Schema
    source: str
    max_payload: int


class RouteCall:
    """One request to an endpoint. `reply` is set by the time `answering` ends."""

    reply: tuple[int, bytes]

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self._packet = endpoint, Envelope()
        self.max_body = endpoint.max_payload + contract.ENVELOPE_ROOM

    @contextlib.contextmanager
    def answering(self) -> Iterator[None]:
        try:
            try:
                yield
            except Refusal as refusal:
                self._answer(refusal)  # Its details may be no JSON.
        except Exception:
            log.exception("%s failed for %s", self._endpoint.name, self._packet.context_id)
            self._answer(Refusal("INTERNAL_ERROR", "The service failed. Its log has the cause"))

    def check_head(self, headers: Mapping[str, str]) -> None:
        contract.check_version(headers.get(contract.VERSION_HEADER))
        contract.check_media_type(headers.get("Content-Type"), "application/json")
        contract.check_length(headers.get("Content-Length"), self._endpoint.max_payload)

    def arguments(self, body: bytes) -> tuple[Any, Packet]:
        """What the route is called with."""
        endpoint = self._endpoint
        if len(body) > self.max_body:
            raise contract.too_large(endpoint.max_payload)
        self._packet, faults = envelope.read(contract.parse(body))
        contract.vet(self._packet, faults, endpoint.input.schema, endpoint.max_payload)
        payload, faults = endpoint.input.load(self._packet.payload)
        contract.refuse_faults(faults, [])
        return payload, opened(self._packet)

    def returned(self, result: Any) -> None:
        payload, faults = self._endpoint.output.dump(result)
        if faults:
            raise contract.invalid_result(faults)
        self._answer(payload)

    def _answer(self, result: Any) -> None:
        self.reply = answer(self._packet, self._endpoint.source, result)


Page = Callable[[], tuple[int, bytes]]
Route = Callable[..., Any]

HEADERS = {contract.VERSION_HEADER: envelope.VERSION, "Content-Type": "application/json"}


class Flask:
    def __init__(self, app: Any) -> None:
        self._app = app

    def get(self, path: str, page: Page, headers: dict[str, str]) -> None:
        def view() -> Any:
            status, body = page()
            return body, status, HEADERS | headers

        self._add(path, view, "GET")

    def post(self, path: str, endpoint: Endpoint, route: Route) -> None:
        from flask import current_app, request

        def view() -> Any:
            call = RouteCall(endpoint)
            with call.answering():
                call.check_head(request.headers)  # type: ignore[arg-type]
                body = b""
                while piece := request.stream.read(call.max_body + 1 - len(body)):
                    if len(body := body + piece) > call.max_body:
                        break
                call.returned(current_app.ensure_sync(route)(*call.arguments(body)))
            return call.reply[1], call.reply[0], HEADERS

        self._add(path, view, "POST")

    def _add(self, path: str, view: Callable[[], Any], verb: str) -> None:
        self._app.add_url_rule(path, path.replace(".", ":"), view, methods=[verb])


class FastApi:
    """Its routes are ordinary ones, so the dependencies of the app or router guard them."""

    def __init__(self, app: Any) -> None:
        self._app = app

    def get(self, path: str, page: Page, headers: dict[str, str]) -> None:
        from starlette.responses import Response

        def view() -> Response:
            status, body = page()
            return Response(body, status, HEADERS | headers)

        self._app.add_api_route(path, view, methods=["GET"], include_in_schema=False)

    def post(self, path: str, endpoint: Endpoint, route: Route) -> None:
        from starlette.concurrency import run_in_threadpool
        from starlette.requests import Request
        from starlette.responses import Response

        async def view(request: Request) -> Response:
            call = RouteCall(endpoint)
            with call.answering():
                call.check_head(request.headers)
                body = b""
                async for piece in request.stream():
                    if len(body := body + piece) > call.max_body:
                        break
                arguments = call.arguments(body)
                if inspect.iscoroutinefunction(route):
                    call.returned(await route(*arguments))
                else:
                    call.returned(await run_in_threadpool(route, *arguments))
            return Response(call.reply[1], call.reply[0], HEADERS)

        self._app.add_api_route(
            path, view, methods=["POST"], name=endpoint.name, description=endpoint.description
        )


def framework_of(app: Any) -> Flask | FastApi:
    if hasattr(app, "add_url_rule"):
        return Flask(app)
    if hasattr(app, "add_api_route"):
        return FastApi(app)
    raise TypeError("A service needs a Flask app or blueprint, or a FastAPI app or router")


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
