"""`onceward token create`, `list` and `revoke`."""

from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from onceward import config
from onceward.cli.exits import Exit, Failure
from onceward.cli.ui import output, screen
from onceward.config import token_file, values
from onceward.config.kinds import Value
from onceward.config.locations import anchored, find_config
from onceward.config.token_file import Token


def create(
    principal: str,
    scope: list[str],
    operator: bool,
    expires_in: str | None,
    path: Path,
    as_json: bool,
) -> None:
    secret, now = token_file.new_secret(), datetime.now(UTC).replace(microsecond=0)
    token = Token(
        sha256=token_file.digest(secret),
        principal=_parse("PRINCIPAL", values.PRINCIPAL, principal),
        scopes=tuple(sorted({_parse("--scope", values.SCOPE, each) for each in scope})),
        operator=operator,
        created_at=now,
        expires_at=None if expires_in is None else _later(now, expires_in),
    )
    with token_file.editing(path) as tokens:
        tokens.append(token)
    if as_json:
        output.write_json({**_fields(token), "token": secret})
    else:
        output.write(f"{secret}\n")
        output.remark(f"That is token {token.id}, of {token.principal}. It is not shown again")


def list_tokens(path: Path, as_json: bool) -> None:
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


def revoke(name: str, path: Path) -> None:
    with token_file.editing(path) as tokens:
        revoked = [token for token in tokens if name in (token.id, token.principal)]
        if not revoked:
            raise Failure("No token has that id or principal. `onceward token list` shows them")
        tokens[:] = [token for token in tokens if token not in revoked]
    for token in revoked:
        output.remark(f"Revoked token {token.id}, of {token.principal}")


def find_file(file: Path | None, config_file: Path | None) -> Path:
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
