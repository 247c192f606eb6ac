"""`onceward console`."""

import os
import socket
from typing import Annotated

import typer

from onceward.cli import output, serving
from onceward.cli.exits import Failure
from onceward.cli.flags import Location

app = typer.Typer(rich_markup_mode=None)


@app.command()
def console(
    port: Annotated[
        int,
        typer.Option(
            "--port", metavar="PORT", min=0, max=65535, help="On loopback. By default a free one."
        ),
    ] = 0,
    ledger: Location = None,
) -> None:
    """Serve a web page that shows what ran, and what needs a person."""
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as fault:
        cause = os.strerror(fault.errno) if fault.errno else fault
        raise Failure(f"Cannot listen on 127.0.0.1:{port}: {cause}") from None
    with listener:
        serving.run(_serve(ledger, listener))


async def _serve(location: str | None, listener: socket.socket) -> None:
    from onceward.cli.deciding import actor
    from onceward.cli.opening import ledger_at
    from onceward.console import standalone

    async with ledger_at(location) as ledger:
        await standalone.serve(ledger, listener, actor(), _announce)


def _announce(address: str) -> None:
    output.remark("Open this address. Whoever has it can settle and approve. Ctrl-C stops")
    output.write(f"{address}\n")
