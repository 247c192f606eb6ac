"""Adds routes to a Flask app or blueprint, or to a FastAPI app or router."""

import inspect
from collections.abc import Callable
from typing import Any

from onceward.core import contract, envelope
from onceward.packets.endpoint import Endpoint, RouteCall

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
