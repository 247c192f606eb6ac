"""`onceward token`."""

from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated, Any

import typer

from onceward import config
from onceward.cli import output
from onceward.cli.exits import Exit, Failure
from onceward.cli.flags import Config, Json
from onceward.config import token_file, values
from onceward.config.anchoring import anchored
from onceward.config.kinds import Value
from onceward.config.locations import find_config
from onceward.config.token_file import Token

_tokens = typer.Typer(rich_markup_mode=None, help="Manage the static tokens of HTTP callers.")
app = typer.Typer(rich_markup_mode=None)
app.add_typer(_tokens, name="token")

File = Annotated[
    Path | None,
    typer.Option("--file", metavar="FILE", help="The file of tokens, in place of [auth]'s."),
]


@_tokens.command()
def create(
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
    file: File = None,
    config_file: Config = None,
    as_json: Json = False,
) -> None:
    """Print a new token. Only its hash is stored."""
    secret, now = token_file.new_secret(), datetime.now(UTC).replace(microsecond=0)
    token = Token(
        sha256=token_file.digest(secret),
        principal=_parse("PRINCIPAL", values.PRINCIPAL, principal),
        scopes=tuple(sorted({_parse("--scope", values.SCOPE, each) for each in scope or ()})),
        operator=operator,
        created_at=now,
        expires_at=None if expires_in is None else _later(now, expires_in),
    )
    with token_file.editing(_path(file, config_file)) as tokens:
        tokens.append(token)
    if as_json:
        output.write_json({**_fields(token), "token": secret})
    else:
        output.write(f"{secret}\n")
        output.remark(f"That is token {token.id}, of {token.principal}. It is not shown again")


@_tokens.command("list")
def list_tokens(file: File = None, config_file: Config = None, as_json: Json = False) -> None:
    """List the tokens, without their secrets."""
    from onceward.cli import screen

    path = _path(file, config_file)
    tokens = token_file.read(path) if path.exists() else []
    if as_json:
        for token in tokens:
            output.write_json(_fields(token))
    elif not tokens:
        output.remark(f"There is no token in {path}")
    else:
        table = screen.table("ID", "PRINCIPAL", "ROLE", "EXPIRES", "SCOPES", folding=1)
        for token in tokens:
            role = "operator" if token.operator else "caller"
            ends = f"{token.expires_at:%Y-%m-%d %H:%M %Z}" if token.expires_at else "never"
            cells = (token.id, token.principal, role, ends, " ".join(token.scopes))
            table.add_row(*map(screen.text, cells))
        screen.draw(table)


@_tokens.command()
def revoke(
    name: Annotated[
        str, typer.Argument(metavar="ID", help="A token's id, or a principal for all of its own.")
    ],
    file: File = None,
    config_file: Config = None,
) -> None:
    """Remove a token. A running gateway refuses it from its next request on."""
    with token_file.editing(_path(file, config_file)) as tokens:
        revoked = [token for token in tokens if name in (token.id, token.principal)]
        if not revoked:
            raise Failure("No token has that id or principal. `onceward token list` shows them")
        tokens[:] = [token for token in tokens if token not in revoked]
    for token in revoked:
        output.remark(f"Revoked token {token.id}, of {token.principal}")


def _path(file: Path | None, config_file: Path | None) -> Path:
    if file:
        return file.expanduser()
    auth = anchored(config.load(config_file), find_config(config_file, search_cwd=True)).auth
    if auth is None or auth.tokens is None:
        advice = 'Add tokens = "tokens.json" under [auth] in onceward.toml, or give --file'
        raise Failure(f"No file of tokens is configured. {advice}", Exit.USAGE)
    return auth.tokens


def _parse(flag: str, kind: Value, text: str) -> Any:
    try:
        return kind.parse(text)
    except ValueError:
        raise Failure(f"{flag}: expected {kind.expected}", Exit.USAGE) from None


def _later(now: datetime, span: str) -> datetime:
    try:
        return now + timedelta(seconds=_parse("--expires-in", values.TIME_LIMIT, span))
    except OverflowError:
        raise Failure("--expires-in: that is too far off", Exit.USAGE) from None


def _fields(token: Token) -> dict[str, Any]:
    names = ("id", "principal", "scopes", "operator", "created_at", "expires_at")
    return {name: getattr(token, name) for name in names}
