"""`install`, `uninstall` and `init`. Each loads its own code only when it is run."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(rich_markup_mode=None)

Clients = Annotated[
    list[str] | None,
    typer.Option("--client", metavar="NAME", help="Only this client, such as cursor. Repeatable."),
]
Files = Annotated[
    list[Path] | None, typer.Option("--file", metavar="PATH", help="Only this file. Repeatable.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show the change, and write nothing.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]


@app.command()
def install(
    client: Clients = None, file: Files = None, dry_run: DryRun = False, yes: Yes = False
) -> None:
    """Wrap the servers of the MCP clients on this machine."""
    from onceward.cli import installing

    raise typer.Exit(installing.run("install", client or [], file or [], dry_run=dry_run, yes=yes))


@app.command()
def uninstall(
    client: Clients = None, file: Files = None, dry_run: DryRun = False, yes: Yes = False
) -> None:
    """Unwrap the servers that `install` wrapped."""
    from onceward.cli import installing

    status = installing.run("uninstall", client or [], file or [], dry_run=dry_run, yes=yes)
    raise typer.Exit(status)
