"""The tools that only read."""

import asyncio
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import groupby, islice
from typing import Any, Literal, TypeVar

from onceward.servers.code import answers, requests
from onceward.servers.code.resolving import Found, Resolver
from onceward.servers.code.symbols import (
    CALL,
    DEFINITION,
    Refused,
    Symbol,
    Use,
    enclosing,
    split_name,
)

_PAGE_CHARACTERS = 40_000
_LONGEST_LINE = 2000
_LONGEST_NAME = 200
_MOST_WORDS = 20
_T = TypeVar("_T")


def paging(asked: requests.Paged, shown: int, total: int) -> dict[str, Any]:
    end = asked.offset + shown
    return {"total": total, "next_offset": end if end < total else None}


def page_of_lines(lines: Iterable[str], limit: int) -> list[str]:
    page, size = [], 0
    for line in islice(lines, limit):
        page.append(_clip(line, _LONGEST_LINE))
        size += len(page[-1])
        if size > _PAGE_CHARACTERS:
            break
    return page


def _clip(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length]}…"


def _page(found: Found[_T], asked: requests.Paged) -> tuple[list[_T], dict[str, Any]]:
    items = found.items[asked.offset : asked.offset + asked.limit]
    fields = paging(asked, len(items), len(found.items))
    return items, {"exact": found.exact, "notes": found.notes, **fields}


async def _describe(resolver: Resolver, symbols: Sequence[Symbol]) -> list[answers.Definition]:
    def describe(symbol: Symbol) -> answers.Definition:
        return answers.Definition(
            name=_clip(symbol.qualified, _LONGEST_NAME),
            kind=symbol.kind,
            end_line=symbol.end_line,
            source=resolver.source(symbol.path).excerpt(symbol.line, symbol.column),
            **symbol.place._asdict(),
        )

    return await asyncio.to_thread(list, map(describe, symbols))


def _cite(resolver: Resolver, use: Use, found: Found[Use]) -> dict[str, Any]:
    path, line, column = use.place
    source = resolver.source(path).excerpt(line, column)
    return {**use.place._asdict(), "source": source, "likely": use.place in found.likely}


async def find_definition(resolver: Resolver, asked: requests.Lookup) -> answers.Definitions:
    symbols, fields = _page(await resolver.definitions(asked), asked)
    return answers.Definitions(results=await _describe(resolver, symbols), **fields)


async def find_references(resolver: Resolver, asked: requests.Lookup) -> answers.References:
    def role(use: Use) -> Literal["definition", "call", "use"]:
        return "definition" if use.roles & DEFINITION else "call" if use.roles & CALL else "use"

    uses, fields = _page(found := await resolver.references(asked), asked)
    results = (answers.Reference(role=role(use), **_cite(resolver, use, found)) for use in uses)
    return answers.References(results=await asyncio.to_thread(list, results), **fields)


async def callers(resolver: Resolver, asked: requests.Lookup) -> answers.Calls:
    @cache
    def bodies(path: str) -> list[Symbol]:
        return [s for s in resolver.store.defined_in(path) if s.kind not in ("field", "variable")]

    def describe(use: Use) -> answers.Call:
        around = enclosing(bodies(use.place.path), use.place.line)
        caller = _clip(around.qualified, _LONGEST_NAME) if around else None
        return answers.Call(caller=caller, **_cite(resolver, use, found))

    found = await resolver.references(asked, CALL)
    uses, fields = _page(found, asked)
    return answers.Calls(results=await asyncio.to_thread(list, map(describe, uses)), **fields)


async def search_symbols(resolver: Resolver, asked: requests.Search) -> answers.Definitions:
    words = [word for part in split_name(asked.query) for word in part.split()]
    if not 0 < len(words) <= _MOST_WORDS:
        raise Refused(f"A query has 1 to {_MOST_WORDS} words.")
    folder = resolver.under_root(asked.path)
    symbols, total = await asyncio.to_thread(
        resolver.store.search, words, asked.kind, folder, asked.offset, asked.limit
    )
    results = await _describe(resolver, symbols)
    return answers.Definitions(exact=False, results=results, **paging(asked, len(results), total))


async def outline(resolver: Resolver, asked: requests.Outline) -> answers.Definitions:
    path = await asyncio.to_thread(resolver.indexed, asked.path)
    symbols = await asyncio.to_thread(resolver.store.defined_in, path)
    is_whole = not await asyncio.to_thread(resolver.store.has_errors, path)
    notes = [] if is_whole else ["Parts of the file could not be parsed, so some may be missing."]
    symbols, fields = _page(Found(symbols, is_whole, notes), asked)
    return answers.Definitions(results=await _describe(resolver, symbols), **fields)


async def read_symbol(resolver: Resolver, asked: requests.Read) -> answers.Passages:
    found = await resolver.definitions(asked)
    return await asyncio.to_thread(_passages, resolver, found, asked)


def _passages(resolver: Resolver, found: Found[Symbol], asked: requests.Read) -> answers.Passages:
    """The lines of all the definitions are paged as one text."""
    numbered = [(s, line) for s in found.items for line in range(s.start_line, s.end_line + 1)]
    numbered, total = numbered[asked.offset :], len(numbered)
    lines = page_of_lines((resolver.source(s.path).line(n) for s, n in numbered), asked.limit)
    results = []
    for symbol, group in groupby(zip(numbered, lines, strict=False), key=lambda row: row[0][0]):
        shown = {number: text for (_, number), text in group}
        passage = answers.Passage(
            name=_clip(symbol.qualified, _LONGEST_NAME),
            path=symbol.path,
            start_line=min(shown),
            end_line=max(shown),
            source="\n".join(shown.values()),
        )
        results.append(passage)
    fields = paging(asked, len(lines), total)
    return answers.Passages(exact=found.exact, notes=found.notes, results=results, **fields)
