"""Turns the content of a file into metadata and chunks."""

import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from html.parser import HTMLParser
from pathlib import PurePath
from typing import Any

from onceward.servers.docs import front_matter
from onceward.servers.docs.chunks import Chunk, split, storable

_SUFFIXES = {
    **dict.fromkeys([".txt", ".text", ".rst", ".adoc", ".org"], "text"),
    **dict.fromkeys([".md", ".markdown", ".mdx"], "markdown"),
    **dict.fromkeys([".html", ".htm", ".xhtml"], "html"),
    ".pdf": "pdf",
}
_TEXT_NAMES = {"README", "LICENSE", "NOTICE", "CHANGELOG", "CHANGES", "INSTALL", "FAQ", "TODO"}
_TERMINAL_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_LONGEST_TITLE = 120
_MOST_LINES = 200_000  # The Markdown parser can take a kilobyte of memory for each.
_MARKDOWN_SECONDS = 10  # Of CPU. Some runs of quotations take it quadratic time.


@dataclass(frozen=True, slots=True)
class Document:
    chunks: list[Chunk]
    metadata: dict[str, Any] = field(default_factory=dict)


@dataclass(slots=True)
class _Section:
    level: int = 0  # 0 for what comes before the first heading.
    title: str = ""
    text: str = ""


class _TooCostly(Exception):
    pass


def format_of(name: str) -> str | None:
    return "text" if name in _TEXT_NAMES else _SUFFIXES.get(PurePath(name).suffix.lower())


def parse(text: str, form: str) -> Document:
    text = re.sub(r"\r\n?", "\n", storable(text).removeprefix("\ufeff"))
    text = _TERMINAL_COLOUR.sub("", text)
    if form == "markdown":
        metadata, body = front_matter.separate(text)
        try:
            sections = _markdown(body)
        except _TooCostly:  # It is still searched, without its headings.
            sections = [_Section(text=body)]
        return Document(list(_chunks(sections)), metadata)
    if form == "html":
        page = _Page()
        # The tag ends the last text. `close` would take quadratic time over an unfinished one.
        page.feed(f"{text}<br>")
        page.end_section()
        if title := " ".join("".join(page.title).split()):
            page.metadata["title"] = title
        return Document(list(_chunks(page.sections)), front_matter.bounded(page.metadata))
    return Document([Chunk(piece) for piece in split(text)])


def from_pages(pages: Iterable[str], title: str | None) -> Document:
    numbered = enumerate(map(storable, pages), 1)
    chunks = [Chunk(piece, page=page) for page, text in numbered for piece in split(text)]
    return Document(chunks, front_matter.bounded({"title": title} if title else {}))


def _chunks(sections: list[_Section]) -> Iterator[Chunk]:
    trail: list[_Section] = []
    for section, following in zip(sections, [*sections[1:], _Section()], strict=True):
        trail = [*(above for above in trail if above.level < section.level), section]
        heading = " > ".join(above.title[:_LONGEST_TITLE] for above in trail if above.title)
        text = section.text
        lost = not text.strip() and following.level <= section.level
        if lost or len(section.title) > _LONGEST_TITLE:  # No other chunk would hold its words.
            text = f"{section.title}\n\n{text}"
        yield from (Chunk(piece, heading or None) for piece in split(text))


def _markdown(text: str) -> list[_Section]:
    from markdown_it import MarkdownIt

    def check_time(*_: object) -> bool:
        if time.thread_time() > deadline:
            raise _TooCostly
        return False

    if text.count("\n") > _MOST_LINES:
        raise _TooCostly
    parser, deadline = MarkdownIt().disable("inline"), time.thread_time() + _MARKDOWN_SECONDS
    parser.block.ruler.before("table", "check_time", check_time)
    tokens = parser.parse(text)
    lines, sections, start = text.split("\n"), [_Section()], 0
    for at, token in enumerate(tokens):
        if token.type == "heading_open" and token.level == 0 and token.map:
            sections[-1].text = "\n".join(lines[start : token.map[0]])
            sections.append(_Section(int(token.tag[1]), " ".join(tokens[at + 1].content.split())))
            start = token.map[1]
    sections[-1].text = "\n".join(lines[start:])
    return sections


class _Page(HTMLParser):
    """Keeps what a reader of the page would see."""

    UNSEEN = frozenset({"script", "style", "template", "svg", "nav"})
    HEADING = re.compile("h[1-6]")
    BLOCK = re.compile(
        "p|div|section|article|main|aside|header|footer|blockquote|pre|table|[uod]l|hr|figure|form"
    )
    LINE = re.compile("br|li|tr|dt|dd|caption|figcaption|summary|option")

    def __init__(self) -> None:
        super().__init__()
        self.sections = [_Section()]
        self.metadata: dict[str, str] = {}
        self.title: list[str] = []
        self._pieces: list[str] = []
        self._unseen: list[str] = []
        self._in_title = self._in_heading = self._in_pre = False

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag in self.UNSEEN:
            self._unseen.append(tag)
        elif self._unseen:
            return
        elif self.HEADING.fullmatch(tag):
            self.end_section()
            self.sections.append(_Section(int(tag[1])))
            self._in_heading = True
        elif tag == "meta":
            name, content = (dict(attrs).get(key) or "" for key in ("name", "content"))
            if name.lower() in ("author", "description", "keywords") and content:
                self.metadata[name.lower()] = content
        else:
            self._edge(tag, opens=True)

    def handle_endtag(self, tag: str) -> None:
        if self._unseen:
            if tag == self._unseen[-1]:
                self._unseen.pop()
        elif self.HEADING.fullmatch(tag):
            self._end_heading()
        else:
            self._edge(tag, opens=False)

    def handle_data(self, data: str) -> None:
        if self._in_title:
            self.title.append(data)
        elif not self._unseen:
            data = data if self._in_pre else re.sub(r"\s+", " ", data)
            after_space = self._pieces and self._pieces[-1][-1].isspace() and not self._in_pre
            if data := data.lstrip() if after_space else data:
                self._pieces.append(data)

    def end_section(self) -> None:
        self._end_heading()
        self.sections[-1].text = re.sub(r"\n\s*\n", "\n\n", self._take())

    def _end_heading(self) -> None:
        if self._in_heading:
            self.sections[-1].title = " ".join(self._take().split()).rstrip("¶")
            self._in_heading = False

    def _edge(self, tag: str, *, opens: bool) -> None:
        self._in_title = tag == "title" and opens
        if tag == "pre":
            self._in_pre = opens
        if self.BLOCK.fullmatch(tag):
            self._pieces.append("\n\n")
        elif opens and self.LINE.fullmatch(tag):
            self._pieces.append("\n")
        elif opens and tag in ("td", "th") and self._pieces[-1:] != ["\n"]:
            self._pieces.append("\t")

    def _take(self) -> str:
        pieces, self._pieces = self._pieces, []
        return "".join(pieces)
