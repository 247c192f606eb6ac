"""One decorated route: from a request's headers and body to its answer, whatever the framework."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import Struct

from onceward.core import contract, envelope
from onceward.core.contract import Refusal
from onceward.core.envelope import Envelope
from onceward.packets.packet import Packet, answer, opened
from onceward.packets.shapes import Schema

log = logging.getLogger("onceward.packets")


class Endpoint(Struct, frozen=True):
    name: str  # "service/route"
    description: str
    effect: str
    input: Schema
    output: Schema
    source: str
    max_payload: int


class RouteCall:
    """One request to an endpoint. `reply` is set by the time `answering` ends."""

    reply: tuple[int, bytes]

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self._packet = endpoint, Envelope()
        self.max_body = endpoint.max_payload + contract.ENVELOPE_ROOM

    @contextlib.contextmanager
    def answering(self) -> Iterator[None]:
        try:
            try:
                yield
            except Refusal as refusal:
                self._answer(refusal)  # Its details may be no JSON.
        except Exception:
            log.exception("%s failed for %s", self._endpoint.name, self._packet.context_id)
            self._answer(Refusal("INTERNAL_ERROR", "The service failed. Its log has the cause"))

    def check_head(self, headers: Mapping[str, str]) -> None:
        contract.check_version(headers.get(contract.VERSION_HEADER))
        contract.check_media_type(headers.get("Content-Type"), "application/json")
        contract.check_length(headers.get("Content-Length"), self._endpoint.max_payload)

    def arguments(self, body: bytes) -> tuple[Any, Packet]:
        """What the route is called with."""
        endpoint = self._endpoint
        if len(body) > self.max_body:
            raise contract.too_large(endpoint.max_payload)
        self._packet, faults = envelope.read(contract.parse(body))
        contract.vet(self._packet, faults, endpoint.input.schema, endpoint.max_payload)
        payload, faults = endpoint.input.load(self._packet.payload)
        contract.refuse_faults(faults, [])
        return payload, opened(self._packet)

    def returned(self, result: Any) -> None:
        payload, faults = self._endpoint.output.dump(result)
        if faults:
            raise contract.invalid_result(faults)
        self._answer(payload)

    def _answer(self, result: Any) -> None:
        self.reply = answer(self._packet, self._endpoint.source, result)
