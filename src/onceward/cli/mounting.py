"""Puts the console at /console, for `--http`."""

import logging
import secrets

from onceward.front.http.app import App
from onceward.front.http.guest import Application, Guest
from onceward.front.http.routes import Route
from onceward.front.http.wire import HttpError
from onceward.ledger import Ledger

log = logging.getLogger(__name__)

PREFIX = "/console"


def mount_console(ledger: Ledger, app: App, address: str) -> None:
    """It takes the callers' tokens. Where there are none, it gets one of its own."""
    authenticator, own_token = app.authenticator, secrets.token_urlsafe(32)

    def load() -> Application:
        from onceward.cli.deciding import actor
        from onceward.console.app import Console
        from onceward.console.viewer import Viewer

        async def authorize(token: str) -> Viewer | None:
            if not authenticator.is_on:
                is_right = secrets.compare_digest(token.encode(), own_token.encode())
                return Viewer(actor(), is_operator=True) if is_right else None
            try:
                caller = await authenticator.caller({"authorization": f"Bearer {token}"})
            except HttpError:
                return None
            return Viewer(caller.principal, caller.is_operator)

        # The gateway has checked the Host by then.
        return Console(ledger, authorize, prefix=PREFIX, allows_host=lambda _: True)

    app.routes.add_prefix(PREFIX, Route(Guest(load), is_public=True))
    fragment = "" if authenticator.is_on else f"#token={own_token}"
    log.info("The console is at %s%s/%s", address, PREFIX, fragment)
