"""`onceward plan` and its flags. Each command loads its own code only when it is run."""

from collections.abc import Coroutine
from pathlib import Path
from typing import Annotated, Any

import typer

from onceward.cli import output, serving
from onceward.cli.exits import Exit
from onceward.cli.flags import Config, Json, Location

app = typer.Typer(rich_markup_mode=None, help="Run stored lists of steps that survive crashes.")

File = Annotated[Path, typer.Argument(metavar="FILE", help="A plan, in YAML or JSON.")]
Run = Annotated[
    str, typer.Argument(metavar="RUN", help="A run's key, or a unique start or end of its id.")
]
Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", metavar="NAME=VALUE", help="An input. NAME alone reads that variable."),
]


def _run(work: Coroutine[Any, Any, Exit]) -> None:
    from onceward.plans import PlanError

    try:
        raise typer.Exit(serving.run(work))
    except PlanError as error:
        for fault in error.faults:
            output.remark(fault)
        raise typer.Exit(Exit.USAGE) from None


@app.command()
def run(
    file: File,
    key: Annotated[
        str | None,
        typer.Option("--key", metavar="KEY", help="The same key resumes, and repeats nothing."),
    ] = None,
    inputs: Inputs = None,
    config: Config = None,
    ledger: Location = None,
    as_json: Json = False,
) -> None:
    """Run a plan, or resume the run that has this key."""
    from onceward.cli import plan_running

    _run(plan_running.run(config, ledger, file, key, inputs or [], as_json))


@app.command()
def check(
    file: File,
    inputs: Inputs = None,
    config: Config = None,
    ledger: Location = None,
    as_json: Json = False,
) -> None:
    """Report every fault of a plan, and run nothing."""
    from onceward.cli import plan_running

    _run(plan_running.check(config, ledger, file, inputs or [], as_json))


@app.command()
def resume(
    run: Run,
    retry_undo: Annotated[
        bool, typer.Option("--retry-undo", help="Send the undo that failed once more.")
    ] = False,
    skip_undo: Annotated[
        bool, typer.Option("--skip-undo", help="Pass over the undo that failed.")
    ] = False,
    inputs: Inputs = None,
    config: Config = None,
    ledger: Location = None,
    as_json: Json = False,
) -> None:
    """Go on with a run that was interrupted or paused."""
    from onceward.cli import plan_running

    if retry_undo and skip_undo:
        raise typer.BadParameter("give either --retry-undo or --skip-undo")
    skip = skip_undo if retry_undo or skip_undo else None
    _run(plan_running.resume(config, ledger, run, skip, inputs or [], as_json))


@app.command()
def cancel(
    run: Run,
    inputs: Inputs = None,
    config: Config = None,
    ledger: Location = None,
    as_json: Json = False,
) -> None:
    """Stop a run and undo its steps, whichever node has it."""
    from onceward.cli import plan_running

    _run(plan_running.cancel(config, ledger, run, inputs or [], as_json))


@app.command("list")
def list_runs(ledger: Location = None, as_json: Json = False) -> None:
    """List the open runs, and the latest."""
    from onceward.cli import plan_showing

    _run(plan_showing.list_runs(ledger, as_json))


@app.command()
def show(
    run: Run,
    mermaid: Annotated[bool, typer.Option("--mermaid", help="Draw its graph as Mermaid.")] = False,
    ledger: Location = None,
    as_json: Json = False,
) -> None:
    """Show a run, each step beside its result."""
    from onceward.cli import plan_showing

    _run(plan_showing.show(ledger, run, mermaid, as_json))


@app.command()
def schema() -> None:
    """Print the JSON Schema of a plan file."""
    from onceward.plans.shape import json_schema

    output.write(output.json_text(json_schema(), indent=2) + "\n", "utf-8")
