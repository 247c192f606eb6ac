"""`onceward ledger`."""

from typing import Annotated

import typer

from onceward.cli import serving
from onceward.cli.flags import Json, Location
from onceward.config import units

app = typer.Typer(rich_markup_mode=None, help="Check, repair, back up, move and prune the ledger.")


@app.command()
def check(ledger: Location = None, as_json: Json = False) -> None:
    """Verify the database, and the rules that every change keeps."""
    from onceward.cli import ledger_keeping

    raise typer.Exit(ledger_keeping.check(ledger, as_json))


@app.command()
def repair(ledger: Location = None, as_json: Json = False) -> None:
    """Free what `check` finds stuck, while gateways go on. It settles no write."""
    from onceward.cli import ledger_keeping

    raise typer.Exit(ledger_keeping.repair(ledger, as_json))


@app.command()
def backup(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A new file.")],
    ledger: Location = None,
    as_json: Json = False,
) -> None:
    """Copy the ledger into a SQLite file, while gateways go on."""
    from onceward.cli import ledger_copying

    ledger_copying.backup(ledger, file, as_json)


@app.command()
def export(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A new file, or - for stdout.")],
    ledger: Location = None,
    as_json: Json = False,
) -> None:
    """Write the ledger as lines of JSON, for `import`."""
    from onceward.cli import ledger_copying

    if as_json and file == "-":
        raise typer.BadParameter("the export itself goes to stdout", param_hint="'--json'")
    ledger_copying.export(ledger, file, as_json)


@app.command("import")
def import_(
    file: Annotated[str, typer.Argument(metavar="FILE", help="An export, or - for stdin.")],
    ledger: Location = None,
    as_json: Json = False,
) -> None:
    """Make a new ledger from an export: all of it, or nothing."""
    from onceward.cli import ledger_copying

    ledger_copying.import_(ledger, file, as_json)


@app.command()
def prune(
    older_than: Annotated[
        str | None,
        typer.Option(metavar="TIME", help='Such as "30d". By default, what is past its retention.'),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count.")] = False,
    ledger: Location = None,
    as_json: Json = False,
) -> None:
    """Remove old, settled work. Its keys are no longer honoured."""
    from onceward.cli import ledger_keeping

    age = None if older_than is None else units.duration(older_than)
    # Elsewhere a bare number is seconds. Here, 30 meant as days would remove nearly everything.
    if older_than is not None and (age is None or not older_than.strip()[-1].isalpha()):
        hint = "'--older-than'"
        raise typer.BadParameter('expected a time with its unit, such as "30d"', param_hint=hint)
    serving.run(ledger_keeping.prune(ledger, age, dry_run, as_json))
