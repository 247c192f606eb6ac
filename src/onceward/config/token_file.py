"""The file of static tokens. It holds their hashes, so reading it lets nobody in."""

import contextlib
import hashlib
import os
import secrets
import stat
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from onceward.config.errors import ConfigError
from onceward.core.callers import is_principal

VERSION = 1
PREFIX = "onceward_"  # Marks our own tokens, also for secret scanners.
WAIT_FOR_WRITER = 3.0

Moment = Annotated[datetime, Meta(tz=True)]


class Token(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    sha256: Annotated[str, Meta(pattern="^[0-9a-f]{64}$")]
    principal: str
    scopes: tuple[str, ...] = ()
    operator: bool = False
    created_at: Moment | None = None
    expires_at: Moment | None = None

    def __post_init__(self) -> None:
        if not is_principal(self.principal):
            raise ValueError('a principal has 1 to 255 printable characters, and is not "local"')

    @property
    def id(self) -> str:
        return self.sha256[:12]


class _Header(Struct):
    version: int


class _File(_Header):
    tokens: list[Token]


def new_secret() -> str:
    return PREFIX + secrets.token_urlsafe(32)


def digest(secret: str) -> str:
    """A slow hash would add nothing, since 256 random bits cannot be guessed."""
    return hashlib.sha256(secret.encode()).hexdigest()


def read(path: Path) -> list[Token]:
    """Raises ConfigError."""
    try:
        data = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
        if (version := msgspec.json.decode(data, type=_Header).version) != VERSION:
            raise ConfigError(f"{path}: its format is {version}, and this release reads {VERSION}")
        return msgspec.json.decode(data, type=_File).tokens
    except FileNotFoundError:
        raise ConfigError(f"{path} does not exist. `onceward token create` makes it") from None
    except OSError as fault:
        raise ConfigError(f"{path} cannot be read: {fault.strerror}") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as fault:
        raise ConfigError(f"{path} is no file of tokens: {fault}") from None


@contextlib.contextmanager
def editing(path: Path) -> Iterator[list[Token]]:
    """Yields the tokens, and stores the list as the block leaves it.

    The lock file is also the draft that replaces the file. So two commands cannot overwrite each
    other's change, and a reader sees all of a change or none of it.
    """
    path = path.resolve()
    draft = path.with_name(f"{path.name}.lock")
    with os.fdopen(_claim(draft), "wb") as file:
        try:
            tokens = read(path) if path.exists() else []
            yield tokens
            file.write(msgspec.json.format(msgspec.json.encode(_File(VERSION, tokens))) + b"\n")
            file.flush()
            os.fsync(file.fileno())
            file.close()
            _copy_ownership(path, draft)
            draft.replace(path)
        except BaseException:
            file.close()
            draft.unlink()
            raise


def _claim(draft: Path) -> int:
    """Creates the lock file exclusively, waiting briefly for another writer to finish."""
    give_up_at = time.monotonic() + WAIT_FOR_WRITER
    while True:
        try:
            return os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        except FileExistsError:
            if time.monotonic() > give_up_at:
                cause = "Another command is changing the tokens. If none is running, delete"
                raise ConfigError(f"{cause} {draft}") from None
            time.sleep(0.02)
        except OSError as fault:
            raise ConfigError(f"Cannot write in {draft.parent}: {fault.strerror}") from None


def _copy_ownership(old: Path, new: Path) -> None:
    """The gateway may run as another user than this command does."""
    with contextlib.suppress(FileNotFoundError, PermissionError):
        before = old.stat()
        new.chmod(stat.S_IMODE(before.st_mode))
        if hasattr(os, "chown"):
            os.chown(new, before.st_uid, before.st_gid)
