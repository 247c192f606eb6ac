"""Stands in for a gateway or a service in a caller's tests."""

import os
from collections.abc import AsyncGenerator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from msgspec import Raw

from onceward.core import contract, envelope
from onceward.core.contract import Refusal
from onceward.core.envelope import Envelope
from onceward.packets.link import Reply
from onceward.packets.packet import Packet, answer, opened
from onceward.packets.shapes import schema_of
from onceward.protocol.rawjson import encode, members, plain


class Double:
    """Give it to a client in place of a URL. It checks packets, and answers from `examples`.

    `schemas` is a folder of files named as under /schemas/, or a mapping of such names to schemas.
    A payload that is the input schema's nth example gets the output schema's nth example, and any
    other gets the first. `calls` holds each endpoint and packet that would have run.
    """

    def __init__(self, schemas: str | os.PathLike[str] | Mapping[str, Any]) -> None:
        if not isinstance(schemas, Mapping):
            files = Path(schemas).iterdir()
            schemas = {f.name: f for f in files if f.name.endswith(("_input.json", "_output.json"))}
        self._schemas = {name: plain(schema_of(s, name).schema) for name, s in schemas.items()}
        self.calls: list[tuple[str, Packet]] = []

    async def request(
        self, verb: str, path: str, headers: Mapping[str, str], body: bytes | None = None
    ) -> Reply:
        _, kind, name = unquote(path).split("/", 2)
        if kind == "schemas" and name in self._schemas:
            return Reply(200, encode(self._schemas[name]))
        return Reply(*self._answer(name, body or b"{}"))

    async def converse(
        self, headers: Mapping[str, str], opening: bytes
    ) -> AsyncGenerator[bytes, None]:
        init = members(Raw(opening))
        _, body = self._answer(plain(init["endpoint"]), bytes(init["packet"]))
        yield encode({"type": "DATA", "kind": "answer", "sequence": 1, "packet": Raw(body)})

    async def close(self) -> None:
        pass

    def _answer(self, endpoint: str, body: bytes) -> tuple[int, bytes]:
        packet = Envelope()
        try:
            packet, faults = envelope.read(contract.parse(body))
            given, returned = self._schema(endpoint, "input"), self._schema(endpoint, "output")
            contract.vet(packet, faults, given, contract.MAX_PAYLOAD)
        except Refusal as refusal:
            return answer(packet, "double", refusal)
        if not (results := returned.get("examples")):
            raise ValueError(f"The output schema of {endpoint} has no examples to answer from")
        self.calls.append((endpoint, opened(packet)))
        pairs = zip(given.get("examples", ()), results, strict=False)
        matches = (result for example, result in pairs if example == plain(packet.payload))
        return answer(packet, "double", next(matches, results[0]))

    def _schema(self, endpoint: str, side: str) -> Any:
        server, _, tool = endpoint.partition("/")
        if (name := contract.schema_name(server, tool, side)) not in self._schemas:
            raise Refusal("NOT_FOUND", f"The double has no schema named {name}")
        return self._schemas[name]
