"""Every command with its flags, and the exit status that a fault becomes.

A command imports its code from `commands/` only when it runs, which keeps `--help` quick.
"""

import re
import signal
import time
from collections.abc import Coroutine
from datetime import datetime
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, cast
from uuid import UUID

import typer

from onceward import __version__
from onceward.cli import SERVING_COMMANDS, run_async
from onceward.cli.exits import Exit, Failure, require_new_sdk
from onceward.cli.ui import output
from onceward.config import ConfigError, units
from onceward.core.matching import Phrase
from onceward.core.operation import State
from onceward.core.text import needs_extra

Json = Annotated[bool, typer.Option("--json", help="Print JSON, one object a line.")]
Location = Annotated[
    str | None,
    typer.Option("--ledger", metavar="PATH", help="By default in the user's state folder."),
]
Config = Annotated[
    Path | None,
    typer.Option("--config", metavar="FILE", help="onceward.toml, or a client's own file."),
]
Trace = Annotated[
    bool, typer.Option("--trace", help="Log every message to stderr, with secrets masked.")
]


# Plain help, like that of `wrap` and `serve`.
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

Id = Annotated[
    str, typer.Argument(metavar="ID", help="An operation's id, or a unique start or end of it.")
]
Note = Annotated[str, typer.Option(metavar="TEXT", help="Why, for the history.")]


def _group(name: str, help_text: str) -> typer.Typer:
    app.add_typer(group := typer.Typer(rich_markup_mode=None, help=help_text), name=name)
    return group


def _run(work: Coroutine[Any, Any, Exit]) -> None:
    raise typer.Exit(run_async(work))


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
    from onceward.cli.commands.demo import story

    signal.signal(signal.SIGINT, signal.default_int_handler)  # It has a folder to remove.
    _run(story.demo())


def _serve(context: typer.Context) -> None:
    """Mostly here to be listed, since `main` starts these two without loading this module."""
    from onceward.cli.commands import serve

    raise typer.Exit(serve.main(str(context.info_name), context.args))


for _name, _summary in SERVING_COMMANDS.items():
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
    from onceward.cli.commands import call

    _run(call.call(config, ledger, tool, arguments, key, as_json, trace))


@app.command()
def tools(config: Config = None, ledger: Location = None, as_json: Json = False) -> None:
    """List the tools, each with its effect."""
    from onceward.cli.commands import tools

    _run(tools.tools(config, ledger, as_json))


@app.command()
def status(ledger: Location = None, as_json: Json = False) -> None:
    """Show the nodes, what runs, what waits and what needs a person."""
    from onceward.cli.commands import status

    _run(status.status(ledger, as_json))


def _only(metavar: str, what: str) -> Any:
    return typer.Option(metavar=metavar, help=f"Only {what}.")


def _moment(flag: str, text: str | None) -> float | None:
    """A duration is that long ago. A time without an offset is local."""
    if text is None:
        return None
    if (age := units.duration(text)) is not None and text.strip()[-1].isalpha():
        return time.time() - age
    try:
        return datetime.fromisoformat(text.strip()).timestamp()
    except (ValueError, OverflowError):
        expected = 'expected a time ago, such as "2h", or a date, such as "2027-03-01 14:00"'
        raise typer.BadParameter(expected, param_hint=f"'{flag}'") from None


def _phrase(text: str) -> Phrase:
    try:
        return Phrase(text)
    except ValueError as fault:
        raise typer.BadParameter(str(fault), param_hint="'--match'") from None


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
    conversation: Annotated[str | None, _only("NAME", "this conversation's calls")] = None,
    server: Annotated[str | None, _only("NAME", "this server's calls")] = None,
    tool: Annotated[
        str | None, _only("NAME", "calls to this tool, by its server's name for it")
    ] = None,
    key: Annotated[str | None, typer.Option("--key", metavar="KEY", help="Only this key.")] = None,
    principal: Annotated[str | None, _only("NAME", "this caller's calls")] = None,
    since: Annotated[str | None, _only("TIME", 'calls since then, such as "2h" or a date')] = None,
    until: Annotated[str | None, _only("TIME", "calls before then")] = None,
    match: Annotated[str | None, _only("TEXT", "calls that hold this text, in any case")] = None,
    ledger: Location = None,
    as_json: Json = False,
) -> None:
    """List what ran, each call beside its result."""
    from onceward.cli.commands import log
    from onceward.core.envelope import key_prefix
    from onceward.core.text import printable
    from onceward.ledger.reports.reports import Wanted

    if limit is not None and not 0 <= limit < 2**63:
        raise typer.BadParameter("it must be a count of operations", param_hint="'--limit'")
    prefix = key_prefix(str(context_id)) if context_id else ""
    source, conversation, server, tool, key, principal = (
        name and printable(name) for name in (source, conversation, server, tool, key, principal)
    )
    span = _moment("--since", since), _moment("--until", until)
    phrase = None if match is None else _phrase(match)
    wanted = Wanted(
        state or (), prefix, source, conversation, server, tool, key, principal, *span, phrase
    )
    _run(log.log(ledger, wanted, limit, follow, as_json))


@app.command()
def show(operation: Id, ledger: Location = None, as_json: Json = False) -> None:
    """Show one call with its result, attempts and history."""
    from onceward.cli.commands import show

    _run(show.show(ledger, operation, as_json))


@app.command()
def resolve(
    operation: Id,
    done: Annotated[bool, typer.Option("--done", help="It happened.")] = False,
    not_done: Annotated[
        bool, typer.Option("--not-done", help="It did not happen, so it may run again.")
    ] = False,
    result: Annotated[
        str | None, typer.Option(metavar="JSON", help="With --done: the result that was lost.")
    ] = None,
    note: Note = "",
    ledger: Location = None,
    as_json: Json = False,
) -> None:
    """Say whether a write with an unknown outcome happened."""
    from onceward.cli.commands import resolve

    if done == not_done:
        raise typer.BadParameter("give either --done or --not-done")
    if result is not None and not done:
        raise typer.BadParameter("--result goes only with --done")
    _run(resolve.resolve(ledger, operation, done, result, note, as_json))


@app.command()
def cancel(operation: Id, ledger: Location = None, as_json: Json = False) -> None:
    """Cancel an operation, whichever node runs it."""
    from onceward.cli.commands import resolve

    _run(resolve.cancel(ledger, operation, as_json))


@app.command()
def approve(operation: Id, note: Note = "", ledger: Location = None, as_json: Json = False) -> None:
    """Let a call that waits for approval run."""
    from onceward.cli.commands import resolve

    _run(resolve.approve(ledger, operation, True, note, as_json))


@app.command()
def deny(operation: Id, note: Note = "", ledger: Location = None, as_json: Json = False) -> None:
    """Refuse a call that waits for approval."""
    from onceward.cli.commands import resolve

    _run(resolve.approve(ledger, operation, False, note, as_json))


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
def undo(
    ids: Annotated[
        list[str] | None, typer.Argument(metavar="[ID]...", help="Operations, or plans' runs.")
    ] = None,
    conversation: Annotated[str | None, _only("NAME", "this conversation's writes")] = None,
    since: Annotated[str | None, _only("TIME", 'writes since then, such as "2h" or a date')] = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    config: Config = None,
    ledger: Location = None,
    as_json: Json = False,
) -> None:
    """Take writes back by their tools' rules, the latest first."""
    from onceward.cli.commands import undo
    from onceward.core.text import printable
    from onceward.plans.undoing import Selection

    if bool(ids) == (conversation is not None or since is not None):
        raise typer.BadParameter("give either ids, or --conversation or --since")
    if as_json and not (yes or dry_run):
        raise typer.BadParameter("--json goes with --yes or --dry-run")
    name = conversation and printable(conversation)
    selection = Selection(ids or (), name, _moment("--since", since))
    _run(undo.undo(config, ledger, selection, dry_run=dry_run, yes=yes, as_json=as_json))


@app.command()
def drill(
    tool: Annotated[str, typer.Argument(metavar="TOOL", help="A name from `onceward tools`.")],
    arguments: Annotated[str, typer.Argument(metavar="JSON", help="Its arguments.")],
    yes: Yes = False,
    config: Config = None,
    ledger: Location = None,
) -> None:
    """Try a tool's reconcile and undo rules, with one real write."""
    from onceward.cli.commands import drill

    _run(drill.drill(config, ledger, tool, arguments, yes))


@app.command()
def install(
    client: Clients = None,
    file: Files = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    login: Annotated[
        bool, typer.Option("--login", help="Log in to servers that need it, and wrap them too.")
    ] = False,
) -> None:
    """Wrap the servers of the MCP clients on this machine."""
    from onceward.cli.commands import install

    status = install.run("install", client or [], file or [], dry_run=dry_run, yes=yes, login=login)
    raise typer.Exit(status)


@app.command()
def uninstall(
    client: Clients = None, file: Files = None, dry_run: DryRun = False, yes: Yes = False
) -> None:
    """Unwrap the servers that `install` wrapped."""
    from onceward.cli.commands import install

    status = install.run("uninstall", client or [], file or [], dry_run=dry_run, yes=yes)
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
    from onceward.cli.commands import init, install

    files = install.chosen_files(client or [], file or []) if client or file else []
    if client and not file:
        files = init.users_files(files)
    _run(init.init(target or [], name, files))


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
    notify: Annotated[
        bool, typer.Option("--notify", help="Send a test event to each [[notify]] hook.")
    ] = False,
    config: Config = None,
    ledger: Location = None,
    as_json: Json = False,
    trace: Trace = False,
) -> None:
    """Check the set-up, and give the cause and the fix of each fault."""
    from onceward.cli.commands import doctor
    from onceward.doctor.examination import Scope

    scope = Scope(
        config=config,
        ledger=ledger,
        clients=client or (),
        files=file or (),
        http=http,
        notify=notify,
    )
    _run(doctor.doctor(scope, as_json, trace))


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
    client_metadata: Annotated[
        str | None,
        typer.Option(metavar="URL", help="A Client ID Metadata Document that you publish."),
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
    from onceward.cli.commands import login

    if scope is not None and not re.fullmatch(r"[ !#-\[\]-~]+", scope):
        raise typer.BadParameter("give names with spaces between them", param_hint="'--scope'")
    if port is not None and not 0 < port < 65536:
        raise typer.BadParameter("it must be from 1 to 65535", param_hint="'--port'")
    if client_metadata is not None and not re.fullmatch(r"https://[^/\s]+/\S+", client_metadata):
        raise typer.BadParameter("give an https URL with a path", param_hint="'--client-metadata'")
    work = login.login(
        config,
        server,
        scope=scope,
        client_id=client_id,
        client_metadata=client_metadata,
        port=port or 0,
        opens_browser=not no_browser,
    )
    _run(work)


@app.command()
def logout(server: Server, config: Config = None) -> None:
    """Delete a remote server's tokens, and revoke them."""
    from onceward.cli.commands import login

    login.logout(config, server)


@app.command()
def console(
    port: Annotated[
        int,
        typer.Option(
            "--port", metavar="PORT", min=0, max=65535, help="On loopback. By default a free one."
        ),
    ] = 0,
    config: Config = None,
    ledger: Location = None,
) -> None:
    """Serve a web page that shows what ran, and what needs a person."""
    from onceward.cli.commands import console

    console.serve(config, ledger, port)


server_app = _group("server", "Run a bundled MCP server on stdio.")

Root = Annotated[Path, typer.Option("--root", metavar="DIR", help="The folder to work in.")]


def _run_server(name: str, root: Path, **options: Any) -> None:
    require_new_sdk(f"The {name} server")
    try:
        # Clients start us with no shell to expand `~`.
        import_module(f"onceward.servers.{name}").serve(root.expanduser(), **options)
    except ModuleNotFoundError as fault:
        if name == "shell" or (fault.name or "onceward").startswith("onceward"):
            raise
        missing = needs_extra(f"The {name} server, for {fault.name},", name)
        raise Failure(missing, Exit.USAGE) from None
    except ValueError as fault:
        raise Failure(str(fault), Exit.USAGE) from None


@server_app.command("shell")
def server_shell(
    root: Root,
    allow: Annotated[
        list[str] | None,
        typer.Option(
            "--allow", metavar="COMMAND", help="Run only this, and no shell text. Repeatable."
        ),
    ] = None,
    sandbox: Annotated[
        bool,
        typer.Option("--sandbox", help="Use bwrap: no network, and writes only under the root."),
    ] = False,
) -> None:
    """Run commands. --root alone confines none of them."""
    _run_server("shell", root, allow=allow or [], sandbox=sandbox)


@server_app.command("code")
def server_code(
    root: Root,
    language_server: Annotated[
        list[str] | None,
        typer.Option(
            "--language-server",
            metavar="LANGUAGE=COMMAND",
            help="Where exact answers come from. Repeatable.",
        ),
    ] = None,
    by_name: Annotated[
        bool, typer.Option("--no-language-server", help="Answer from the index alone.")
    ] = False,
) -> None:
    """Find definitions, references and callers."""
    _run_server("code", root, language_servers=language_server or [], exact=not by_name)


@server_app.command("docs")
def server_docs(
    root: Root,
    model: Annotated[
        str | None,
        typer.Option(
            "--model", metavar="NAME_OR_FOLDER|none", help="The model that makes the embeddings."
        ),
    ] = None,
) -> None:
    """Search text, Markdown, HTML and PDF files."""
    _run_server("docs", root, model=model)


token_app = _group("token", "Manage the static tokens of HTTP callers.")

TokenFile = Annotated[
    Path | None,
    typer.Option("--file", metavar="FILE", help="The file of tokens, in place of [auth]'s."),
]


@token_app.command("create")
def token_create(
    principal: Annotated[str, typer.Argument(metavar="PRINCIPAL", help="Whose token it is.")],
    scope: Annotated[
        list[str] | None, typer.Option("--scope", metavar="SCOPE", help="Grant this. Repeatable.")
    ] = None,
    operator: Annotated[
        bool, typer.Option("--operator", help="Let it see and settle everyone's work.")
    ] = False,
    expires_in: Annotated[
        str | None, typer.Option(metavar="TIME", help='Such as "90d". By default it never expires.')
    ] = None,
    file: TokenFile = None,
    config_file: Config = None,
    as_json: Json = False,
) -> None:
    """Print a new token. Only its hash is stored."""
    from onceward.cli.commands import token

    path = token.find_file(file, config_file)
    token.create(principal, scope or [], operator, expires_in, path, as_json)


@token_app.command("list")
def token_list(file: TokenFile = None, config_file: Config = None, as_json: Json = False) -> None:
    """List the tokens, without their secrets."""
    from onceward.cli.commands import token

    token.list_tokens(token.find_file(file, config_file), as_json)


@token_app.command("revoke")
def token_revoke(
    name: Annotated[
        str, typer.Argument(metavar="ID", help="A token's id, or a principal for all of its own.")
    ],
    file: TokenFile = None,
    config_file: Config = None,
) -> None:
    """Remove a token. A running gateway refuses it from its next request on."""
    from onceward.cli.commands import token

    token.revoke(name, token.find_file(file, config_file))


ledger_app = _group("ledger", "Check, repair, back up, move and prune the ledger.")


@ledger_app.command("check")
def ledger_check(ledger: Location = None, as_json: Json = False) -> None:
    """Verify the database, and the rules that every change keeps."""
    from onceward.cli.commands import ledger as command

    raise typer.Exit(command.check(ledger, as_json))


@ledger_app.command("repair")
def ledger_repair(ledger: Location = None, as_json: Json = False) -> None:
    """Free what `check` finds stuck, while gateways go on. It settles no write."""
    from onceward.cli.commands import ledger as command

    raise typer.Exit(command.repair(ledger, as_json))


@ledger_app.command("backup")
def ledger_backup(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A new file.")],
    ledger: Location = None,
    as_json: Json = False,
) -> None:
    """Copy the ledger into a SQLite file, while gateways go on."""
    from onceward.cli.commands import ledger as command

    command.backup(ledger, file, as_json)


@ledger_app.command("export")
def ledger_export(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A new file, or - for stdout.")],
    ledger: Location = None,
    as_json: Json = False,
) -> None:
    """Write the ledger as lines of JSON, for `import`."""
    from onceward.cli.commands import ledger as command

    if as_json and file == "-":
        raise typer.BadParameter("the export itself goes to stdout", param_hint="'--json'")
    command.export(ledger, file, as_json)


@ledger_app.command("import")
def ledger_import(
    file: Annotated[str, typer.Argument(metavar="FILE", help="An export, or - for stdin.")],
    ledger: Location = None,
    as_json: Json = False,
) -> None:
    """Make a new ledger from an export: all of it, or nothing."""
    from onceward.cli.commands import ledger as command

    command.import_(ledger, file, as_json)


@ledger_app.command("prune")
def ledger_prune(
    older_than: Annotated[
        str | None,
        typer.Option(metavar="TIME", help='Such as "30d". By default, what is past its retention.'),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count.")] = False,
    ledger: Location = None,
    as_json: Json = False,
) -> None:
    """Remove old, settled work. Its keys are no longer honoured."""
    from onceward.cli.commands import ledger as command

    age = None if older_than is None else units.duration(older_than)
    # Elsewhere a bare number is seconds. Here, 30 meant as days would remove nearly everything.
    if older_than is not None and (age is None or not older_than.strip()[-1].isalpha()):
        hint = "'--older-than'"
        raise typer.BadParameter('expected a time with its unit, such as "30d"', param_hint=hint)
    run_async(command.prune(ledger, age, dry_run, as_json))


@ledger_app.command("erase")
def ledger_erase(
    match: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Such as an email address, in any case.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count.")] = False,
    yes: Yes = False,
    listing: Annotated[bool, typer.Option("--list", help="Only list earlier erasures.")] = False,
    ledger: Location = None,
    as_json: Json = False,
) -> None:
    """Remove all settled work's data that holds some text. Its keys are still honoured."""
    from onceward.cli.commands import erase

    if listing == (match is not None):
        raise typer.BadParameter("give either --match or --list")
    if match is None:
        _run(erase.list_erasures(ledger, as_json))
    else:
        _run(erase.erase(ledger, _phrase(match), dry_run=dry_run, yes=yes, as_json=as_json))


agent_app = _group("agent", "Let a model work towards a goal with the tools.")


def _duration(text: str) -> float:
    if not (parsed := units.duration(text)):
        raise typer.BadParameter("it must be a time such as 90s or 2h")
    return parsed


def _count(flag: str, help_text: str) -> Any:
    return typer.Option(flag, metavar="N", min=1, max=10**12, help=help_text)


_MODEL = typer.Option("--model", metavar="NAME", help="openai:NAME or anthropic:NAME.")
_RUN = typer.Argument(metavar="RUN", help="A run's key, or a unique start or end of its id.")

BaseUrl = Annotated[
    str | None, typer.Option("--base-url", metavar="URL", help="The endpoint of the model.")
]
MaxTurns = Annotated[int | None, _count("--max-turns", "Model turns in all. Default 50.")]
MaxTokens = Annotated[int | None, _count("--max-tokens", "Tokens in all. Default 2000000.")]
MaxOutput = Annotated[int | None, _count("--max-output", "Tokens in one answer. Default 8192.")]
Budget = Annotated[int | None, _count("--context", "Tokens in one request. Default 60000.")]
MaxTime = Annotated[
    float | None,
    typer.Option("--max-time", metavar="TIME", parser=_duration, help="Time at work. Default 1h."),
]


@agent_app.command("run")
def agent_run(
    goal: Annotated[str, typer.Argument(metavar="GOAL", help="What the model is to achieve.")],
    model: Annotated[str, _MODEL],
    key: Annotated[
        str | None, typer.Option("--key", metavar="KEY", help="The same key resumes the run.")
    ] = None,
    base_url: BaseUrl = None,
    max_turns: MaxTurns = None,
    max_tokens: MaxTokens = None,
    max_time: MaxTime = None,
    max_output: MaxOutput = None,
    context: Budget = None,
    config: Config = None,
    ledger: Location = None,
    as_json: Json = False,
) -> None:
    """Start a run, and print the model's final answer."""
    from onceward.cli.commands import agent

    given = _given(locals())
    _run(agent.run(config, ledger, goal, key, given, as_json))


@agent_app.command("resume")
def agent_resume(
    run: Annotated[str, _RUN],
    model: Annotated[str | None, _MODEL] = None,
    base_url: BaseUrl = None,
    max_turns: MaxTurns = None,
    max_tokens: MaxTokens = None,
    max_time: MaxTime = None,
    max_output: MaxOutput = None,
    context: Budget = None,
    config: Config = None,
    ledger: Location = None,
    as_json: Json = False,
) -> None:
    """Go on with a run that was stopped or paused. Flags that are left out stay as they were."""
    from onceward.cli.commands import agent

    given = _given(locals())
    _run(agent.resume(config, ledger, run, given, as_json))


def _given(flags: dict[str, Any]) -> dict[str, Any]:
    from onceward.agent.options import Options

    return {name: flags[name] for name in Options.__struct_fields__ if name in flags}


@agent_app.command("show")
def agent_show(
    run: Annotated[str | None, _RUN] = None, ledger: Location = None, as_json: Json = False
) -> None:
    """Show a run, each call beside its purpose and result. With no RUN, list the latest."""
    from onceward.cli.commands import agent

    _run(agent.show(ledger, run, as_json))


plan_app = _group("plan", "Run stored lists of steps that survive crashes.")

PlanPath = Annotated[Path, typer.Argument(metavar="FILE", help="A plan, in YAML or JSON.")]
Run = Annotated[str, _RUN]
Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", metavar="NAME=VALUE", help="An input. NAME alone reads that variable."),
]


def _run_plan(work: Coroutine[Any, Any, Exit]) -> None:
    from onceward.plans import PlanError

    try:
        raise typer.Exit(run_async(work))
    except PlanError as error:
        for fault in error.faults:
            output.remark(fault)
        raise typer.Exit(Exit.USAGE) from None


@plan_app.command("run")
def plan_run(
    file: PlanPath,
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
    from onceward.cli.commands import plan

    _run_plan(plan.run(config, ledger, file, key, inputs or [], as_json))


@plan_app.command("check")
def plan_check(
    file: PlanPath,
    inputs: Inputs = None,
    config: Config = None,
    ledger: Location = None,
    as_json: Json = False,
) -> None:
    """Report every fault of a plan, and run nothing."""
    from onceward.cli.commands import plan

    _run_plan(plan.check(config, ledger, file, inputs or [], as_json))


@plan_app.command("resume")
def plan_resume(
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
    from onceward.cli.commands import plan

    if retry_undo and skip_undo:
        raise typer.BadParameter("give either --retry-undo or --skip-undo")
    skip = skip_undo if retry_undo or skip_undo else None
    _run_plan(plan.resume(config, ledger, run, skip, inputs or [], as_json))


@plan_app.command("cancel")
def plan_cancel(
    run: Run,
    inputs: Inputs = None,
    config: Config = None,
    ledger: Location = None,
    as_json: Json = False,
) -> None:
    """Stop a run and undo its steps, whichever node has it."""
    from onceward.cli.commands import plan

    _run_plan(plan.cancel(config, ledger, run, inputs or [], as_json))


@plan_app.command("list")
def plan_list(ledger: Location = None, as_json: Json = False) -> None:
    """List the open runs, and the latest."""
    from onceward.cli.commands import plan

    _run_plan(plan.list_runs(ledger, as_json))


@plan_app.command("show")
def plan_show(
    run: Run,
    mermaid: Annotated[bool, typer.Option("--mermaid", help="Draw its graph as Mermaid.")] = False,
    ledger: Location = None,
    as_json: Json = False,
) -> None:
    """Show a run, each step beside its result."""
    from onceward.cli.commands import plan

    _run_plan(plan.show(ledger, run, mermaid, as_json))


@plan_app.command("schema")
def plan_schema() -> None:
    """Print the JSON Schema of a plan file."""
    from onceward.plans.shape import json_schema

    output.write(output.json_text(json_schema(), indent=2) + "\n", "utf-8")


# Typer does not export this class, and its home differs between releases.
_USAGE_ERROR = typer.BadParameter.__mro__[1]


def main() -> int:
    try:
        return int(app(prog_name="onceward", standalone_mode=False) or Exit.OK)
    except output.ReaderLeft:
        return Exit.OK
    except Exception as fault:
        failure = _as_failure(fault)
        output.remark(str(failure))
        return failure.status


def _as_failure(fault: Exception) -> Failure:
    from onceward.engine.decisions import Refused
    from onceward.ledger import LedgerError

    if isinstance(fault, Failure):
        return fault
    if isinstance(fault, ConfigError):
        return Failure(str(fault), Exit.USAGE)
    if isinstance(fault, LedgerError | Refused):
        return Failure(str(fault))
    if isinstance(fault, OSError):
        return Failure(str(fault) or repr(fault))
    if isinstance(fault, _USAGE_ERROR):
        usage = cast(typer.BadParameter, fault)
        command = usage.ctx.command_path if usage.ctx else "onceward"
        return Failure(f"{usage.format_message().rstrip('.')} (see {command} --help)", Exit.USAGE)
    return Failure(f"Internal error: {fault!r}")
