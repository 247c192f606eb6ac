"""`doctor`, `login` and `logout`."""

import re
from pathlib import Path
from typing import Annotated

import typer

from onceward.cli import serving
from onceward.cli.flags import Config, Json, Location, Trace

app = typer.Typer(rich_markup_mode=None)

Server = Annotated[
    str, typer.Argument(metavar="SERVER", help="A configured or wrapped server's name, or a URL.")
]


@app.command()
def doctor(
    client: Annotated[
        list[str] | None,
        typer.Option("--client", metavar="NAME", help="Check only this client's files."),
    ] = None,
    file: Annotated[
        list[Path] | None,
        typer.Option("--file", metavar="PATH", help="Check only this file of a client."),
    ] = None,
    http: Annotated[
        str | None,
        typer.Option("--http", metavar="[HOST:]PORT", help="Check that a gateway can listen here."),
    ] = None,
    config: Config = None,
    ledger: Location = None,
    as_json: Json = False,
    trace: Trace = False,
) -> None:
    """Check the set-up, and give the cause and the fix of each fault."""
    from onceward.cli import doctoring
    from onceward.doctor.examination import Scope

    scope = Scope(config=config, ledger=ledger, clients=client or (), files=file or (), http=http)
    raise typer.Exit(serving.run(doctoring.doctor(scope, as_json, trace)))


@app.command()
def login(
    server: Server,
    scope: Annotated[
        str | None,
        typer.Option("--scope", metavar="'A B'", help="By default, what the server asks for."),
    ] = None,
    client_id: Annotated[
        str | None,
        typer.Option(metavar="ID", help="A client that you registered with the issuer."),
    ] = None,
    port: Annotated[
        int | None,
        typer.Option("--port", metavar="PORT", help="Where the browser comes back, on 127.0.0.1."),
    ] = None,
    no_browser: Annotated[
        bool, typer.Option("--no-browser", help="Only print the address to open.")
    ] = False,
    config: Config = None,
) -> None:
    """Log in to a remote server, with OAuth."""
    from onceward.cli import logging_in

    if scope is not None and not re.fullmatch(r"[ !#-\[\]-~]+", scope):
        raise typer.BadParameter("give names with spaces between them", param_hint="'--scope'")
    if port is not None and not 0 < port < 65536:
        raise typer.BadParameter("it must be from 1 to 65535", param_hint="'--port'")
    work = logging_in.login(
        config,
        server,
        scope=scope,
        client_id=client_id,
        port=port or 0,
        opens_browser=not no_browser,
    )
    raise typer.Exit(serving.run(work))


@app.command()
def logout(server: Server, config: Config = None) -> None:
    """Delete a remote server's tokens, and revoke them."""
    from onceward.cli import logging_in

    logging_in.logout(config, server)
