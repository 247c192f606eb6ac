"""`onceward server` and its flags. Each server is loaded only when it is run."""

from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer

from onceward.cli.exits import Exit, Failure
from onceward.core.text import needs_extra

_servers = typer.Typer(rich_markup_mode=None, help="Run a bundled MCP server on stdio.")
app = typer.Typer(rich_markup_mode=None)
app.add_typer(_servers, name="server")

Root = Annotated[Path, typer.Option("--root", metavar="DIR", help="The folder to work in.")]


def _serve(name: str, root: Path, **options: Any) -> None:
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


@_servers.command()
def shell(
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
    _serve("shell", root, allow=allow or [], sandbox=sandbox)


@_servers.command()
def code(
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
    _serve("code", root, language_servers=language_server or [], exact=not by_name)


@_servers.command()
def docs(
    root: Root,
    model: Annotated[
        str | None,
        typer.Option(
            "--model", metavar="NAME_OR_FOLDER|none", help="The model that makes the embeddings."
        ),
    ] = None,
) -> None:
    """Search text, Markdown, HTML and PDF files."""
    _serve("docs", root, model=model)
