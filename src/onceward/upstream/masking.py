"""Takes the secrets out of messages and headers, so that a trace can be shared."""

import re
from collections.abc import Iterable
from typing import Any

from msgspec import Raw

from onceward.config import Settings
from onceward.config.secrets import SHORTEST
from onceward.core.text import MASK, masked
from onceward.protocol.rawjson import encode, nests_deeper_than, plain, split

REMEMBERED = 1000  # How many secrets seen on the wire stay masked wherever they appear again.
DEEPEST = 200

_SECRET_FIELD = re.compile(
    r"(?i)(.*[-_])?((access|refresh|id|auth|api|bearer)?[-_]?token|(client)?secret|password"
    r"|passphrase|(api|private)[-_]?key|authorization|cookie)"
)
_SECRET_HEADER = re.compile(
    r"(?i)authorization|cookie|token|secret|passw|credential|signature|assertion|jwt"
    r"|(?<!idempotency-)key|auth(?!enticate)|websocket-protocol"
)
# What follows each of these is secret, whoever wrote it.
_IN_TEXT = re.compile(
    r"(?i)(\bbearer\s+(?![\w-]+=\S))[\w.~+/-]{8,}=*"
    r"|([?&#][\w-]{0,40}(?:token|key|secret|code|sig|session_?id)=)[^\s&\"'\\]+"
    r"|(://)[^\s/@\"]+(?=@)"
    r"|()\beyJ[\w-]{8,}\.[\w-]+\.[\w-]*"
)


class Masker:
    """Masks by the rules of all servers, since a message does not say which one it is for."""

    def __init__(self) -> None:
        self._configured: set[str] = set()
        self._met: dict[str, None] = {}
        self._secrets: list[str] = []
        self._redacted: set[str] = set()

    def learn(self, settings: Settings) -> None:
        for server in (*settings.servers, *([settings.plans.server] if settings.plans else [])):
            self._configured.update(server.secrets)
            tables = (table.get("redact", ()) for _, table in server.tools)
            self._redacted.update(server.defaults.redact, *tables)
        self.remember([])

    def remember(self, values: Iterable[str]) -> None:
        for value in values:
            if len(value) >= SHORTEST:
                self._met.pop(value, None)
                self._met[value] = None
        self._met = dict.fromkeys(list(self._met)[-REMEMBERED:])
        self._secrets = sorted({*self._configured, *self._met}, key=len, reverse=True)

    def text(self, text: str) -> str:
        text = masked(text, self._secrets)
        return _IN_TEXT.sub(lambda found: found[found.lastindex or 0] + MASK, text)

    def header(self, name: str, value: str) -> str:
        if name.lower() == "mcp-session-id":  # Enough to tell sessions apart, but not to join one.
            return value[: min(8, len(value) // 3)] + "…"
        mirrors_argument = name.lower().startswith("mcp-param-")
        if _SECRET_HEADER.search(name) or (mirrors_argument and self._redacted):
            self.remember(value.split()[-1:])
            return MASK
        return self.text(value)

    def message(self, data: bytes) -> str:
        """The message with its secrets masked. One without any keeps its exact text."""
        try:
            if not nests_deeper_than(data, DEEPEST):
                return self.text(encode(self._clean(Raw(data))).decode())
        except (ValueError, RecursionError):
            pass
        return self.fragment(data)

    def fragment(self, data: bytes) -> str:
        """Masks invalid JSON. A secret has no clear end there, so all after its name is cut."""
        text = self.text(data.decode(errors="replace"))
        for name in re.finditer(r"[\"']([^\"'\\]{1,200})\\?[\"']\s*:", text):
            if self._is_secret(name[1]):
                return f"{text[: name.end()]} {MASK}"
        return text

    def _is_secret(self, name: str) -> bool:
        return name in self._redacted or (len(name) < 100 and bool(_SECRET_FIELD.fullmatch(name)))

    def _clean(self, value: Raw) -> Any:
        """`value` itself, unless something in it is hidden."""
        parts = split(value)
        if parts is None:
            text = plain(value)  # A secret may be spelled with escapes.
            hidden = self.text(text) if isinstance(text, str) else text
            return value if hidden == text else hidden
        if isinstance(parts, list):
            items = [self._clean(item) for item in parts]
            return value if items == parts else items
        fields = {name: self._field(name, part) for name, part in parts.items()}
        return value if fields == parts else fields

    def _field(self, name: str, value: Raw) -> Any:
        # A schema lists the names of secret arguments, but holds no values.
        if name == "inputSchema" or name == "outputSchema":
            return value
        if not self._is_secret(name):
            return self._clean(value)
        self.remember(_scalars(plain(value)))  # A server may well quote it in its answer.
        return MASK


def _scalars(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        parts = value.values() if isinstance(value, dict) else value
        return [scalar for part in parts for scalar in _scalars(part)]
    return [str(value)]
