"""Renames a symbol in two calls: one shows the diff, and one applies exactly that diff.

Nothing is remembered between them. The second call works the rename out again, and goes
ahead only if every file's bytes, before and after, give the same digest.
"""

import asyncio
import hashlib
import keyword
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, groupby
from pathlib import Path
from typing import NamedTuple

import apsw

from onceward.servers.code import answers, requests
from onceward.servers.code.diffing import unified
from onceward.servers.code.exact import Edit
from onceward.servers.code.languages import family_of, language_of
from onceward.servers.code.lsp import Unanswered
from onceward.servers.code.parsing import parse
from onceward.servers.code.reading import page_of_lines, paging
from onceward.servers.code.resolving import Resolver, Target
from onceward.servers.code.sources import LARGEST, Source, split_lines
from onceward.servers.code.symbols import DEFINITION, IMPORTED, Place, Refused, distinct, relatives
from onceward.servers.root import Root

_CHANGED = "A file has changed since that diff, so nothing was written. Ask for the diff again."
_writing = threading.Lock()


class Rewrite(NamedTuple):
    source: Source
    text: str
    data: bytes


async def rename_symbol(resolver: Resolver, asked: requests.Rename) -> answers.Renamed:
    await asyncio.to_thread(resolver.index.scan)  # A file that we missed would keep the old name.
    try:
        target = await asyncio.to_thread(resolver.target, asked)
        _check(target, asked.new_name)
        edits: set[Edit] = set()
        for place in _homes(target):
            if place not in {edit.start for edit in edits}:
                edits.update(await _edits(resolver, place, target.name, asked.new_name))
    except Refused as refusal:
        if asked.confirm:
            raise Refused(f"Nothing was written by this call. {refusal}") from None
        raise
    return await asyncio.to_thread(_carry_out, resolver, asked, target, sorted(edits))


def _check(target: Target, new_name: str) -> None:
    if not target.places:
        raise Refused(f"No such definition of {target.name} is indexed.")
    rivals = distinct(each for each in target.symbols if each.kind != "declaration")
    if len(rivals) > 1 and not target.position:
        listed = ", ".join(f"{each.qualified} ({each.path}:{each.line})" for each in rivals[:10])
        raise Refused(
            f"{len(rivals)} symbols have this name. Qualify it, or give a position: {listed}"
        )
    is_python = family_of(target.places[0].path) == "python"
    plain = new_name if is_python else re.sub(r"^#|\$", "_", new_name)
    if not plain.isidentifier() or (is_python and keyword.iskeyword(new_name)):
        raise Refused(f"{new_name!r} is not a valid name.")
    if new_name == target.name:
        raise Refused(f"It is already named {new_name}.")


def _homes(target: Target) -> list[Place]:
    """To a language server, the branches of an `if` may each define a symbol of their own."""
    if target.position:
        return [target.position]
    return [each.place for each in target.symbols if each.identity == target.symbols[0].identity]


async def _edits(resolver: Resolver, place: Place, name: str, new_name: str) -> list[Edit]:
    """Asks until the server has been sent every file that it edits, so no place is stale."""
    if not (server := resolver.servers.serving(place.path)):
        raise Refused(f"A rename must be exact, and no language server is set for {place.path}.")
    sent = await asyncio.to_thread(resolver.documents, place, name)
    try:
        homes, outside, _ = await server.definition(place, sent)
        if outside or any(resolver.index.why_absent(home.path) for home in homes):
            raise Refused(f"{name} is defined outside the root, or in an ignored file.")
        while edits := await server.rename(place, sent, new_name):
            unsent = {edit.start.path for edit in edits} - {source.path for source in sent}
            if not unsent:
                await asyncio.to_thread(_check_imports, resolver, name, set(homes), edits)
                return edits
            sent += await asyncio.to_thread(list, map(resolver.source, sorted(unsent)))
        raise Unanswered("cannot rename this symbol")
    except Unanswered as fault:
        raise Refused(f"A rename must be exact, and {server.name} {fault}.") from None


def _check_imports(resolver: Resolver, name: str, homes: set[Place], edits: list[Edit]) -> None:
    """`ty` would respell an import and leave the module, or what it cannot find, as it is."""
    uses, edited = resolver.store.uses(name), {edit.start for edit in edits}
    imports = {place for place, roles in uses if roles & IMPORTED}
    definitions = (homes | {place for place, roles in uses if roles & DEFINITION}) - imports
    if imports & (edited | homes) and not definitions & edited:
        raise Refused(f"{name} is a module, or comes from one that cannot be found.")


def _carry_out(
    resolver: Resolver, asked: requests.Rename, target: Target, edits: list[Edit]
) -> answers.Renamed:
    edited = {edit.start for edit in edits}
    taken = {(each.path, each.container): each for each in resolver.store.named(asked.new_name)}
    for symbol in resolver.store.named(target.name):
        if symbol.place in edited and (rival := taken.get((symbol.path, symbol.container))):
            raise Refused(f"{rival.qualified} is already defined at {rival.path}:{rival.line}.")
    by_file = groupby(edits, key=lambda edit: edit.start.path)
    rewrites = [_rewrite(resolver.source(path), list(group)) for path, group in by_file]
    kin = relatives(target.symbols, resolver.store.named(target.name))
    by_name = {use.place for use in resolver.uses(target)[1]} | {each.place for each in kin}
    left = sorted(by_name - edited)
    quoted = [place for rewrite in rewrites for place in _quoted(target.name, rewrite)]
    paths = {place.path for place in edited}
    clashes = [use.place for use in resolver.store.uses(asked.new_name) if use.place.path in paths]
    notes = [
        *_warning("Not renamed, though they match by name", left),
        *_warning("Not renamed, as they are strings", quoted),
        *_warning("The new name is already in use", clashes),
    ]
    digest = _digest(rewrites)
    if asked.confirm:
        if asked.confirm != digest:
            raise Refused(_CHANGED)
        write_all(resolver.index.root, rewrites)
        with suppress(apsw.Error):  # The rename has happened, whatever ails the index.
            resolver.index.scan()
    diff = [
        line
        for source, text, _ in rewrites
        for line in unified(source.path, source.lines, split_lines(text))
    ]
    page = page_of_lines(diff[asked.offset :], asked.limit)
    return answers.Renamed(
        exact=True,
        notes=notes,
        applied=bool(asked.confirm),
        confirm=digest,
        files=len(rewrites),
        edits=len(edits),
        diff="".join(f"{line}\n" for line in page),
        **paging(asked, len(page), len(diff)),
    )


def _rewrite(source: Source, edits: Sequence[Edit]) -> Rewrite:
    """Keeps the encoding, the mark and the line ends."""
    path, old = source.path, source.decoded
    if old.text.encode(old.encoding, "replace") != source.data:
        raise Refused(
            f"{path} holds bytes that are not {old.encoding}, which a rewrite would lose."
        )
    starts = [0, *accumulate(map(len, source.lines))]

    def offset(place: Place) -> int:
        return starts[min(place.line, len(starts)) - 1] + source.offset(place.line, place.column)

    pieces: list[str] = []
    done = 0
    for edit in edits:
        if offset(edit.start) < done:
            raise Refused(f"The language server's edits to {path} overlap.")
        pieces += old.text[done : offset(edit.start)], edit.text
        done = offset(edit.end)
    text = "".join(pieces) + old.text[done:]
    if len(split_lines(text)) != len(source.lines):
        raise Refused(f"The language server would add or remove lines in {path}.")
    language = language_of(path)
    if (
        language
        and parse(path, text, language).has_errors > parse(path, old.text, language).has_errors
    ):
        raise Refused(f"The new name would break the syntax of {path}.")
    try:
        return Rewrite(source, text, text.encode(old.encoding))
    except UnicodeEncodeError:
        raise Refused(
            f"The new name cannot be written in {path}, which is {old.encoding}."
        ) from None


def _quoted(name: str, rewrite: Rewrite) -> Iterator[Place]:
    """A string that is just the name, as in `__all__` or `getattr`, may well mean the symbol."""
    for number, line in enumerate(split_lines(rewrite.text), 1):
        if f'"{name}"' in line or f"'{name}'" in line:
            yield Place(rewrite.source.path, number, 1)


def _warning(what: str, places: Sequence[Place]) -> Iterator[str]:
    if lines := list(dict.fromkeys(f"{path}:{line}" for path, line, _ in places)):
        more = f" and {len(lines) - 10} more" if len(lines) > 10 else ""
        yield f"{what}: {', '.join(lines[:10])}{more}."


def _digest(rewrites: Sequence[Rewrite]) -> str:
    digest = hashlib.sha256()
    for source, _, data in rewrites:
        for part in (source.path.encode(), source.data, data):
            digest.update(hashlib.sha256(part).digest())
    return digest.hexdigest()[:16]


def write_all(root: Root, rewrites: Sequence[Rewrite]) -> None:
    """Stages every file before it replaces one, and puts the old ones back if one fails."""
    staged: list[Path] = []

    def stage(path: Path, data: bytes) -> Path:
        handle, name = tempfile.mkstemp(dir=path.parent, prefix=".onceward-")
        staged.append(Path(name))
        with os.fdopen(handle, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(handle)
        shutil.copymode(path, name)
        return Path(name)

    replaced: list[tuple[Path, Path]] = []
    with _writing:
        try:
            swaps = []
            for source, _, data in rewrites:
                path = root.resolve(source.path)
                if not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
                    raise Refused(f"{source.path} is read-only, so nothing was written.")
                swaps.append((path, stage(path, data), stage(path, source.data)))
            if any(root.read_bytes(s.path, LARGEST) != s.data for s, _, _ in rewrites):
                raise Refused(_CHANGED)
            for path, new, old in swaps:
                new.replace(path)
                replaced.append((path, old))
        except OSError as fault:
            for path, old in replaced:
                old.replace(path)
            raise Refused(f"The rename failed, and every file is as it was: {fault}") from None
        finally:
            for leftover in staged:
                leftover.unlink(missing_ok=True)
