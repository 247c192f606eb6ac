"""Reads the server entries of any client's file into one form. It changes nothing."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct, structs

from onceward.config.clients.files import ClientFile, find_files
from onceward.config.clients.known import OTHER, Client, Form, Keys, Limit
from onceward.config.clients.source import Source, dig
from onceward.config.command_line import Wrapping, own_command, read_wrapping
from onceward.config.errors import ConfigError, Place
from onceward.config.locations import expand_home
from onceward.config.settings import ServerSettings

_VARIABLE = r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}"
# `${env:VAR}`, OpenCode's `{env:VAR}`, and Continue's `${{ secrets.VAR }}`.
_OTHER_SPELLINGS = r"(?<!\$)\$?\{env:(\w+)\}|\$\{\{\s*secrets\.(\w+)\s*\}\}"


class Entry(Struct, frozen=True, kw_only=True):
    """One server, as the client would start it. Variables stand as they were written."""

    file: ClientFile
    name: str
    place: Place  # Of `fields`.
    fields: dict[str, Any]  # The table that holds its command or its URL.
    whole: dict[str, Any]  # The whole entry. In some clients' forms `fields` is nested in it.
    data: dict[str, Any]  # The whole file.
    form: Form
    command: str | None  # With no `url` either, it is not a server that we could reach.
    args: tuple[str, ...]
    env: Mapping[str, str]
    cwd: str | None
    url: str | None
    headers: Mapping[str, str]
    is_enabled: bool

    @property
    def client(self) -> Client:
        """The one whose form its file has."""
        return self.file.clients[0]

    @property
    def timeout(self) -> float | None:
        """The seconds that it or its file sets for a call. None leaves them to the client."""
        seconds = self.limit(self.client.call_limits)
        return seconds and min(seconds, self.client.longest_limit)

    @property
    def start_within(self) -> float | None:
        """The seconds that the client is told to wait for its start, if Onceward would not."""
        seconds = self.limit(self.client.start_limits, may_be_longer=True)
        # A project's file is shared, so nothing of this shell's goes into it.
        if self.client.start_variable and not self.file.project:
            seconds = _whole_number(os.environ.get(self.client.start_variable)) / 1000
        if not seconds or seconds <= ServerSettings(name="", prefix="").start_within:
            return None
        return min(seconds, self.client.longest_limit)

    def limit(self, places: Iterable[Limit], *, may_be_longer: bool = False) -> float | None:
        for place in places:
            table = self.whole if place.path.startswith(".") else self.data
            value = dig(table, tuple(place.path.lstrip(".").split(".")))
            if isinstance(value, int | float) and value is not True and 0 < value < 2**53:
                return max(round(value * place.unit, 3), 0.001)
            if seconds := round(_whole_number(value) * place.unit, 3):
                # The client may ignore a number in quotes, and a receipt must come in time anyway.
                return seconds if may_be_longer or seconds < self.client.habits.timeout else None
        return None

    @property
    def is_sse(self) -> bool:
        """Whether the client speaks nothing but HTTP+SSE to its URL."""
        # Whatever the `type` says, VS Code tries both, and `httpUrl` means Streamable HTTP.
        if not self.url or self.place[0] == "servers" or self.fields.get("httpUrl"):
            return False
        kinds = (self.fields.get(key) for key in ("type", "transport", "transportType"))
        return str(next(filter(None, kinds), self.form.default_type)).lower() == "sse"

    @property
    def names_server(self) -> bool:
        """Some clients list their own extensions in the same table."""
        signs = {self.form.command, "args", *self.form.urls, *OTHER.form.urls}
        return not signs.isdisjoint(self.fields)

    @property
    def project(self) -> Path | None:
        """Claude Code keeps a project's servers in the user's file."""
        return Path(str(self.place[1])) if self.place[0] == "projects" else self.file.project

    @property
    def label(self) -> str:
        """What tells it from the other entries of its file."""
        return self.name if self.project == self.file.project else f"{self.name} of {self.project}"

    @property
    def argv(self) -> list[str]:
        return [self.command, *self.args] if self.command else []

    @property
    def is_wrapped(self) -> bool:
        """Whether it starts `onceward wrap` or `onceward serve`."""
        return own_command(self.argv) is not None

    @property
    def wrapping(self) -> Wrapping | None:
        """Its options, and the server behind it, if it is wrapped."""
        words = own_command(self.argv)
        return read_wrapping(words[1:], self.env) if words else None

    @property
    def ledger(self) -> str | None:
        """The ledger that a wrapped entry names. None leaves it to the default."""
        if (wrapping := self.wrapping) is None:
            return None
        return wrapping.options.get("--ledger") or self.env.get("ONCEWARD_LEDGER")

    def in_our_words(self, text: str) -> str:
        """Spells the client's variables as `${VAR}`, and fills in those that stand for folders."""
        if self.client.fills_bare:
            text = re.sub(r"\$([A-Za-z_]\w*)", r"${\1}", text)
        if "${workspaceFolder}" in text:
            text = text.replace("${workspaceFolder}", str(self.project or Path.cwd()))
        text = text.replace("${userHome}", expand_home("~"))
        return re.sub(_OTHER_SPELLINGS, lambda found: f"${{{found[1] or found[2]}}}", text)

    def filled(self) -> "Entry":
        """With the variables that are known here filled in. Any other stays as it is."""

        def value(found: re.Match[str]) -> str:
            default = found[0] if found[2] is None else found[2]
            return os.environ.get(found[1]) or default

        def fill(text: str) -> str:
            return re.sub(_VARIABLE, value, self.in_our_words(text))

        return structs.replace(
            self,
            command=self.command and fill(self.command),
            args=tuple(map(fill, self.args)),
            env={name: fill(text) for name, text in self.env.items()},
            cwd=self.cwd and fill(self.cwd),
            url=self.url and fill(self.url),
            headers={name: fill(text) for name, text in self.headers.items()},
        )


def read_entries(file: ClientFile, source: Source | None = None) -> list[Entry]:
    """Raises ConfigError, with the line and the cause, if the file does not parse."""
    data = (source or Source(file.path)).data
    tables = dict.fromkeys(keys for client in file.clients for keys in client.tables)
    return [
        _entry(file, data, name, place)
        for keys in tables
        for table in _places(data, keys, ())
        for name, place in _named(dig(data, table), table)
        if _is_entry(file.clients[0], data, place)
    ]


def _is_entry(client: Client, data: dict[str, Any], place: Place) -> bool:
    """A server may have the name of a setting beside it. Its `type` tells it apart."""
    if client.not_servers and place[1] in client.not_servers:
        is_server = isinstance(dig(data, (*place[:2], "type")), str)
        if is_server != (len(place) == 2):
            return False
    return isinstance(dig(data, place), dict)


def wrapped_servers(folder: Path) -> dict[str, Entry]:
    """The entries that run `wrap --name NAME`, by that name. A user's file comes first."""
    found: dict[str, Entry] = {}
    for file in find_files(folder):
        with contextlib.suppress(ConfigError):
            for entry in read_entries(file):
                if entry.wrapping and (name := entry.wrapping.options.get("--name")):
                    found.setdefault(name, entry)
    return found


def _places(data: Any, keys: Keys, place: Place) -> Iterator[Place]:
    if not keys:
        yield place
    elif isinstance(data, dict):
        for key in data if keys[0] == "*" else data.keys() & keys[:1]:
            yield from _places(data[key], keys[1:], (*place, key))


def _named(table: Any, place: Place) -> Iterator[tuple[str, Place]]:
    if isinstance(table, dict):
        yield from ((str(name), (*place, name)) for name in table)
    elif isinstance(table, list):
        for position, entry in enumerate(table):
            name = dig(entry, ("name",)) or dig(entry, ("uses",)) or f"server-{position + 1}"
            yield str(name), (*place, position)


def _entry(file: ClientFile, data: dict[str, Any], name: str, place: Place) -> Entry:
    whole, form = dig(data, place), file.clients[0].form
    off_list = dig(data, (*place[:-2], *file.clients[0].off_list))
    is_off = whole.get("disabled") is True or whole.get("enabled") is False
    if isinstance(whole.get("transport"), dict):  # Cline.
        place = (*place, "transport")
    elif isinstance(whole.get("command"), dict):  # Zed's older form.
        place, form = (*place, "command"), structs.replace(form, command="path")
    fields = dig(data, place)
    if "headers" in fields:  # Continue also reads files in the usual form.
        form = structs.replace(form, headers=("headers",))
    command, *args = _argv(fields, form) or [""]
    urls = (fields.get(key) for key in form.urls)
    return Entry(
        file=file,
        name=name,
        place=place,
        fields=fields,
        whole=whole,
        data=data,
        form=form,
        command=command or None,
        args=tuple(args),
        env=_texts(fields.get(form.env)),
        cwd=fields["cwd"] if isinstance(fields.get("cwd"), str) else None,
        url=next((url for url in urls if url and isinstance(url, str)), None),
        headers=_texts(dig(fields, form.headers)),
        is_enabled=not (is_off or (isinstance(off_list, list) and name in off_list)),
    )


def _argv(fields: dict[str, Any], form: Form) -> list[str]:
    words = fields.get(form.command)
    if form.args:
        args = fields.get(form.args) or []
        words = [words, *args] if isinstance(args, list) else None
    if not isinstance(words, list) or not isinstance(dig(words, (0,)), str):
        return []
    return [_text(word) for word in words]


def _texts(table: Any) -> dict[str, str]:
    pairs = table.items() if isinstance(table, dict) else ()
    return {str(name): _text(value) for name, value in pairs if value is not None}


def _text(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _whole_number(text: Any) -> int:
    """Zero for anything but digits."""
    return int(text) if isinstance(text, str) and re.fullmatch(r"[0-9]{1,15}", text) else 0
