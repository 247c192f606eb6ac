"""`install`, `uninstall` and `init`. Each loads its own code only when it is run."""

from pathlib import Path
from typing import Annotated

import typer

from onceward.cli import output, serving

app = typer.Typer(rich_markup_mode=None)

Clients = Annotated[
    list[str] | None,
    typer.Option("--client", metavar="NAME", help="A client, such as cursor. Repeatable."),
]
Files = Annotated[
    list[Path] | None, typer.Option("--file", metavar="PATH", help="A client's file. Repeatable.")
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


@app.command()
def init(
    target: Annotated[
        list[str] | None,
        typer.Argument(metavar="SERVER", help="Its URL, or its command line after `--`."),
    ] = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="The name of that server.")
    ] = None,
    client: Clients = None,
    file: Files = None,
    schema: Annotated[
        bool, typer.Option("--schema", help="Only print the configuration's JSON Schema.")
    ] = False,
) -> None:
    """Write a commented onceward.toml, from a server or from a client's file."""
    if [bool(target), bool(client or file), schema].count(True) > 1:
        raise typer.BadParameter("give only one of a server, a client's file and --schema")
    if name and not target:
        raise typer.BadParameter("it names the server that follows `--`", param_hint="'--name'")
    if schema:
        from onceward.config.json_schema import json_schema

        output.write(output.json_text(json_schema(), indent=2) + "\n", "utf-8")
        return
    from onceward.cli import drafting, installing

    files = installing.chosen_files(client or [], file or []) if client or file else []
    if client and not file:
        files = drafting.users_files(files)
    raise typer.Exit(serving.run(drafting.init(target or [], name, files)))
