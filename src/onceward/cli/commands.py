"""The commands and their flags. Each loads its own code only when it is run."""

import signal
from collections.abc import Coroutine
from typing import Annotated, Any
from uuid import UUID

import typer

from onceward import __version__
from onceward.cli import (
    adopt_commands,
    agent_commands,
    console_commands,
    doctor_commands,
    ledger_commands,
    output,
    plan_commands,
    server_commands,
    serving,
    token_commands,
)
from onceward.cli.exits import Exit
from onceward.cli.flags import Config, Json, Location, Trace
from onceward.core.operation import State

# Plain help, like that of `wrap` and `serve`.
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

Id = Annotated[
    str, typer.Argument(metavar="ID", help="An operation's id, or a unique start or end of it.")
]
Note = Annotated[str, typer.Option(metavar="TEXT", help="Why, for the history.")]


def _run(work: Coroutine[Any, Any, Exit]) -> None:
    raise typer.Exit(serving.run(work))


@app.callback(invoke_without_command=True)
def onceward(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """An MCP gateway that makes a write happen at most once."""
    if version:
        output.write(f"onceward {__version__}\n")
        raise typer.Exit
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())
        raise typer.Exit(Exit.USAGE)


@app.command()
def demo() -> None:
    """Lose an answer and retry, without Onceward and with it."""
    from onceward.cli.demo import story

    signal.signal(signal.SIGINT, signal.default_int_handler)  # It has a folder to remove.
    _run(story.demo())


def _serve(context: typer.Context) -> None:
    """Mostly here to be listed, since `main` starts these two without loading this module."""
    raise typer.Exit(serving.main(str(context.info_name), context.args))


for _name, _summary in serving.SUMMARIES.items():
    _as_given = {"allow_extra_args": True, "ignore_unknown_options": True}
    app.command(_name, help=_summary, context_settings=_as_given)(_serve)


@app.command()
def call(
    tool: Annotated[str, typer.Argument(metavar="TOOL", help="A name from `onceward tools`.")],
    arguments: Annotated[
        str,
        typer.Argument(metavar="JSON", help="Its arguments, or - for stdin.", show_default=False),
    ] = "{}",
    key: Annotated[
        str | None,
        typer.Option("--key", metavar="KEY", help="The same key never runs twice."),
    ] = None,
    config: Config = None,
    ledger: Location = None,
    as_json: Json = False,
    trace: Trace = False,
) -> None:
    """Call one tool, and wait for its answer."""
    from onceward.cli import calling

    _run(calling.call(config, ledger, tool, arguments, key, as_json, trace))


@app.command()
def tools(config: Config = None, ledger: Location = None, as_json: Json = False) -> None:
    """List the tools, each with its effect."""
    from onceward.cli import tools

    _run(tools.tools(config, ledger, as_json))


@app.command()
def status(ledger: Location = None, as_json: Json = False) -> None:
    """Show the nodes, what runs, what waits and what needs a person."""
    from onceward.cli import status

    _run(status.status(ledger, as_json))


@app.command()
def log(
    state: Annotated[
        list[State] | None,
        typer.Option(metavar="STATE", help=f"Only in this state: {', '.join(State)}."),
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on to print what is new or changes.")
    ] = False,
    limit: Annotated[
        int | None,
        typer.Option("--limit", "-n", metavar="N", help="Only the last N. A table has 50."),
    ] = None,
    context_id: Annotated[
        UUID | None, typer.Option(metavar="ID", help="Only the calls of packets with this id.")
    ] = None,
    source: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only the calls of packets from this sender.")
    ] = None,
    ledger: Location = None,
    as_json: Json = False,
) -> None:
    """List what ran, each call beside its result."""
    from onceward.cli import listing
    from onceward.core.envelope import key_prefix
    from onceward.core.text import printable
    from onceward.ledger.reports.reports import Wanted

    if limit is not None and not 0 <= limit < 2**63:
        raise typer.BadParameter("it must be a count of operations", param_hint="'--limit'")
    prefix = key_prefix(str(context_id)) if context_id else ""
    wanted = Wanted(state or (), prefix, source and printable(source))
    _run(listing.log(ledger, wanted, limit, follow, as_json))


@app.command()
def show(operation: Id, ledger: Location = None, as_json: Json = False) -> None:
    """Show one call with its result, attempts and history."""
    from onceward.cli import showing

    _run(showing.show(ledger, operation, as_json))


@app.command()
def resolve(
    operation: Id,
    done: Annotated[bool, typer.Option("--done", help="It happened.")] = False,
    not_done: Annotated[
        bool, typer.Option("--not-done", help="It did not happen, so it may run again.")
    ] = False,
    note: Note = "",
    ledger: Location = None,
    as_json: Json = False,
) -> None:
    """Say whether a write with an unknown outcome happened."""
    from onceward.cli import deciding

    if done == not_done:
        raise typer.BadParameter("give either --done or --not-done")
    _run(deciding.resolve(ledger, operation, done, note, as_json))


@app.command()
def cancel(operation: Id, ledger: Location = None, as_json: Json = False) -> None:
    """Cancel an operation, whichever node runs it."""
    from onceward.cli import deciding

    _run(deciding.cancel(ledger, operation, as_json))


@app.command()
def approve(operation: Id, note: Note = "", ledger: Location = None, as_json: Json = False) -> None:
    """Let a call that waits for approval run."""
    from onceward.cli import deciding

    _run(deciding.approve(ledger, operation, True, note, as_json))


@app.command()
def deny(operation: Id, note: Note = "", ledger: Location = None, as_json: Json = False) -> None:
    """Refuse a call that waits for approval."""
    from onceward.cli import deciding

    _run(deciding.approve(ledger, operation, False, note, as_json))


for _group in (adopt_commands, doctor_commands, console_commands, server_commands, token_commands):
    app.add_typer(_group.app)
app.add_typer(ledger_commands.app, name="ledger")
app.add_typer(agent_commands.app, name="agent")
app.add_typer(plan_commands.app, name="plan")
