"""Finds what a request means: exactly where a language server can tell, and else by name."""

import asyncio
import re
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from onceward.servers.code import symbols as rules
from onceward.servers.code.exact import LanguageServer, LanguageServers
from onceward.servers.code.index import Index
from onceward.servers.code.languages import family_of
from onceward.servers.code.lsp import Unanswered
from onceward.servers.code.requests import Lookup, Selection
from onceward.servers.code.sources import Source
from onceward.servers.code.symbols import ALIASED, DEFINITION, MEMBER, Place, Refused, Symbol, Use

_MOST_NAMESAKES = 10  # Each costs the language server a search of the whole root.
_MOST_ALIASES = 20
_MOST_DOUBTED = 50  # Each costs the language server one look-up.
_IMPLICIT = re.compile(r"__\w+__|constructor")
_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Target:
    name: str
    symbols: list[Symbol]  # The definitions that could be meant.
    position: Place | None = None

    @property
    def places(self) -> list[Place]:
        """Where to ask a language server."""
        return [self.position] if self.position else [symbol.place for symbol in self.symbols]


@dataclass(frozen=True, slots=True)
class Found(Generic[_T]):
    items: list[_T]
    exact: bool = False
    notes: list[str] = field(default_factory=list)
    likely: frozenset[Place] = frozenset()  # Items that match by name, among exact ones.


class Resolver:
    """Serves one call, and reads each file once for it."""

    def __init__(self, index: Index, servers: LanguageServers) -> None:
        self.index, self.store, self.servers = index, index.store, servers
        self._sources: dict[str, Source] = {}

    def source(self, path: str) -> Source:
        if path not in self._sources:
            try:
                self._sources[path] = self.index.read(path)
            except (OSError, ValueError) as fault:
                raise Refused(f"{path} cannot be read: {fault}") from None
        return self._sources[path]

    def under_root(self, path: str) -> str:
        real = self.index.root.resolve(path)
        try:
            real.stat()
        except OSError as fault:
            raise Refused(f"{path}: {fault.strerror}.") from None
        return self.index.root.relative(real)

    def indexed(self, path: str) -> str:
        path = self.under_root(path)
        self.index.refresh(path)
        if why := self.index.why_absent(path):
            raise Refused(f"{path} is not indexed: {why}.")
        return path

    def target(self, asked: Selection) -> Target:
        if asked.path and asked.line:
            return self._at(self.indexed(asked.path), asked.line, asked.column, asked.name)
        if not asked.name or asked.line or asked.column:
            raise Refused("Give a `name`, or a position as `path` and `line`.")
        *qualifiers, name = rules.split_name(asked.name)
        folder = self.under_root(asked.path or ".")
        self.index.refresh(folder)
        symbols = [each for each in self.store.named(name) if rules.is_under(each.path, folder)]
        return Target(name, rules.qualified_by(qualifiers, symbols))

    def _at(self, path: str, line: int, column: int | None, name: str | None) -> Target:
        source = self.source(path)
        if line > len(source.lines):
            raise Refused(f"{path} has only {len(source.lines)} lines.")
        words = source.words(line)
        if column:  # A cursor just after a name still means it.
            words = [(at, word) for at, word in words if at <= column <= at + len(word)]
        if name:
            words = [(at, word) for at, word in words if word == rules.split_name(name)[-1]]
        columns = {at for at, _ in words}
        found = [
            (word, use)
            for word in dict.fromkeys(word for _, word in words)
            for use in self.store.uses_in(path, word)
            if use.place.line == line and use.place.column in columns
        ]
        found = [each for each in found if each[1].roles & DEFINITION and not name][:1] or found
        if not found:
            raise Refused(f"No such symbol at {path}:{line}. Comments and strings hold none.")
        if len({word for word, _ in found}) > 1:
            raise Refused(f"{path}:{line} holds several names. Give a `column` or a `name`.")
        word, (place, roles) = found[0]
        kin = [each for each in self.store.named(word) if family_of(each.path) == family_of(path)]
        here = [each for each in kin if each.place == place]
        nearby = [each for each in kin if each.path == path and not roles & MEMBER]
        return Target(word, here or nearby or kin, place)

    def documents(self, place: Place, name: str) -> list[Source]:
        """What a language server is sent: the place's file, and those it might misread."""
        odd = [p for p in self.store.not_plain(name) if family_of(p) == family_of(place.path)]
        return [self.source(path) for path in dict.fromkeys([place.path, *odd])]

    def _server(self, place: Place, asked: Lookup) -> LanguageServer | None:
        return None if asked.by_name else self.servers.serving(place.path)

    async def definitions(self, asked: Lookup) -> Found[Symbol]:
        target = await asyncio.to_thread(self.target, asked)
        if not target.places and (count := len(self.store.named(target.name))):
            return Found([], notes=[f"The plain name {target.name} has {count} definitions."])
        if not (target.position and (server := self._server(target.position, asked))):
            return Found(target.symbols)
        try:
            documents = await asyncio.to_thread(self.documents, target.position, target.name)
            places, outside, files = await server.definition(target.position, documents)
            if not (places or outside):
                raise Unanswered("does not know this symbol")
        except Unanswered as fault:
            return Found(target.symbols, notes=[f"{server.name} {fault}."])
        symbols = (self._symbol(place, target.name, place.path in files) for place in places)
        notes = ["It is defined outside the root."] if outside else []
        return Found(await asyncio.to_thread(list, symbols), True, notes)

    def _symbol(self, place: Place, name: str, is_file: bool) -> Symbol:
        """Locals, modules and what ignored files define are not in the index."""
        for symbol in self.store.defined_in(place.path):
            if symbol.place == place and not is_file:
                return symbol
        source = self.source(place.path)
        if is_file or (place[1:] == (1, 1) and (1, name) not in source.words(1)):
            return Symbol(place.path, name, "", "module", 1, 1, 1, max(1, len(source.lines)))
        return Symbol(place.path, name, "", "variable", *place[1:], place.line, place.line)

    async def references(self, asked: Lookup, role: int = 0) -> Found[Use]:
        """All of them, or those in one role."""
        target = await asyncio.to_thread(self.target, asked)
        notes = []
        if not target.symbols and not target.position:
            if asked.path:
                raise Refused(f"{asked.name} is not defined in {asked.path}.")
            notes.append(f"No definition of {asked.name} is indexed. These use its last name.")
        elif (count := len(rules.distinct(target.symbols))) > 1 and not target.position:
            notes.append(f"{count} symbols have this name. Qualify it, or give a position.")
        if _IMPLICIT.fullmatch(target.name) and any(s.kind == "method" for s in target.symbols):
            notes.append("Calls that do not spell its name are left out, such as those of a class.")
        uses, by_name = await asyncio.to_thread(self.uses, target)
        by_name = [use for use in by_name if use.roles & role == role]
        servers = {p: server for p in target.places if (server := self._server(p, asked))}
        if not 0 < len(servers) == len(target.places) <= _MOST_NAMESAKES:
            return Found(by_name, notes=notes)
        places: set[Place] = set()
        for place, server in servers.items():
            try:
                places |= await self._exact(server, place, target.name)
                aliases = await asyncio.to_thread(self._aliases, target.name, uses, places)
                for at, alias in aliases[:_MOST_ALIASES]:
                    if at not in places:
                        places |= await self._exact(server, at, alias)
            except Unanswered as fault:
                return Found(by_name, notes=[*notes, f"{server.name} {fault}."])
        if len(aliases) > _MOST_ALIASES:
            notes.append(f"Only {_MOST_ALIASES} of its {len(aliases)} aliases were followed.")
        left = [it.place for it in by_name if it.place not in places and not it.roles & DEFINITION]
        ours = places | {use.place for use in uses if not use.roles & DEFINITION}
        likely = set(left[_MOST_DOUBTED:])
        for place in left[:_MOST_DOUBTED]:
            if not await self._means_another(place, target.name, ours, asked):
                likely.add(place)
        if likely:
            notes.append(f"{len(likely)} of them, marked `?`, are only likely. The rest are exact.")
        found = await asyncio.to_thread(self._with_roles, places | likely, uses)
        is_whole = not likely and len(aliases) <= _MOST_ALIASES
        items = [use for use in found if use.roles & role == role]
        return Found(items, is_whole, notes, frozenset(likely))

    async def _means_another(self, use: Place, name: str, ours: set[Place], asked: Lookup) -> bool:
        """Only if the language server can say which. It leaves out what it cannot resolve."""
        if (server := self._server(use, asked)) is None:
            return False
        try:
            documents = await asyncio.to_thread(self.documents, use, name)
            places, outside, _ = await server.definition(use, documents)
        except Unanswered:
            return False
        # In a package's own folder, an import of that package may lead to an installed copy.
        is_in_package = (self.index.root.path / "__init__.py").exists()
        return ours.isdisjoint(places) and bool(places or (outside and not is_in_package))

    async def _exact(self, server: LanguageServer, place: Place, name: str) -> set[Place]:
        documents = await asyncio.to_thread(self.documents, place, name)
        if places := (await server.references(place, documents)).places:
            return {each for each in places if not self.index.why_absent(each.path)}
        raise Unanswered("does not know this symbol")

    def _aliases(self, name: str, uses: list[Use], places: set[Place]) -> list[tuple[Place, str]]:
        """`ty` does not follow `import name as alias`, so it is asked about each alias too."""
        aliases = []
        for place, roles in uses:
            if roles & ALIASED and place in places:
                words = self.source(place.path).words(place.line)
                match [(column, word) for column, word in words if column > place.column]:
                    case [(_, "as"), (column, alias), *_] if alias != name:
                        aliases.append((place._replace(column=column), alias))
        return aliases

    def uses(self, target: Target) -> tuple[list[Use], list[Use]]:
        """Every use of the name, and those that could mean the target."""
        uses = self.store.uses(target.name)
        if target.position and not target.symbols:
            family = family_of(target.position.path)
            return uses, [use for use in uses if family_of(use.place.path) == family]
        return uses, rules.plausible(uses, target.symbols, self.store.named(target.name))

    def _with_roles(self, places: set[Place], uses: list[Use]) -> list[Use]:
        roles = dict(uses)
        for place in places - roles.keys():  # It goes by another name there.
            word = dict(self.source(place.path).words(place.line)).get(place.column, "")
            roles.update(self.store.uses_in(place.path, word))
        return [Use(place, roles.get(place, 0)) for place in sorted(places)]
