"""JSON-RPC messages: bytes in, typed messages out, and back."""

import re
from typing import Any

from msgspec import Raw, Struct

from onceward.protocol import rawjson
from onceward.protocol.framing import EDGE, Oversized
from onceward.protocol.rawjson import Fields, as_object, encode, plain

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603

MAX_DEPTH = 200
NO_MEMORY = "The message does not fit in the gateway's memory"

RequestId = int | str


class Answer(Struct, frozen=True):
    """What a response carries: a result, or a JSON-RPC error."""

    body: Fields
    is_error: bool = False

    @property
    def error_code(self) -> Any:
        return plain(self.body.get("code")) if self.is_error else None

    @property
    def error_message(self) -> str:
        return rawjson.string(self.body.get("message")) or "no reason given"


def error(code: int, message: str, data: Any = None) -> Answer:
    return Answer({"code": code, "message": message} | ({"data": data} if data else {}), True)


# For a request that was taken in, and so may have been acted on.
OUT_OF_MEMORY = error(
    INTERNAL_ERROR,
    "The request or its answer does not fit in the gateway's memory. A write may have happened:"
    " `onceward log` and the onceward_operation tool show whether it did",
)


class RpcError(Exception):
    """Ends the handling of a request with this error as its answer."""

    def __init__(self, code: int, message: str, data: Any = None) -> None:
        super().__init__(message)
        self.answer = error(code, message, data)

    @classmethod
    def carrying(cls, answer: Answer) -> "RpcError":
        fault = cls(INTERNAL_ERROR, answer.error_message)
        fault.answer = answer
        return fault


class Request(Struct, frozen=True):
    id: RequestId
    method: str
    params: Fields


class Notification(Struct, frozen=True):
    method: str
    params: Fields


class Response(Struct, frozen=True):
    id: RequestId | None
    answer: Answer


class Malformed(Struct, frozen=True):
    """Bytes that are no usable message, with whatever could be told about them."""

    code: int
    cause: str
    id: RequestId | None = None
    is_response: bool = False

    def refusal(self) -> Response:
        return Response(None if self.is_response else self.id, error(self.code, self.cause))


Message = Request | Notification | Response
Incoming = Message | Malformed


def read(data: bytes | Oversized, limit: int) -> Incoming | list[Incoming]:
    if isinstance(data, Oversized):
        cause = f"The message is larger than the limit of {limit} bytes (max_message)"
        cause = NO_MEMORY if data.lacked_memory else cause
        return unreadable(INVALID_REQUEST, cause, data.head, data.tail)
    return parse(data)


def parse(data: bytes) -> Incoming | list[Incoming]:
    """One message, or a list for a batch. Never raises."""
    try:
        return _parse(data)
    except MemoryError:
        return unreadable(INVALID_REQUEST, NO_MEMORY, data[:EDGE], data[-EDGE:])


def _parse(data: bytes) -> Incoming | list[Incoming]:
    if rawjson.nests_deeper_than(data, MAX_DEPTH):
        cause = f"The message is nested deeper than the limit of {MAX_DEPTH} levels"
        return unreadable(INVALID_REQUEST, cause, data[:EDGE], data[-EDGE:])
    try:
        if not data.isascii():
            data.decode()
        parts = rawjson.split(data)
    except ValueError as fault:
        cause = "is not valid UTF-8" if isinstance(fault, UnicodeError) else f"is not JSON: {fault}"
        return unreadable(PARSE_ERROR, f"The message {cause}", data[:EDGE], b"")
    if type(parts) is list and parts:
        return [_classify(as_object(part)) for part in parts]
    return _classify(parts if type(parts) is dict else None)


def _classify(envelope: Fields | None) -> Incoming:
    if envelope is None:
        return Malformed(INVALID_REQUEST, "A message must be a JSON object")
    given_id = plain(envelope.get("id"))
    request_id = given_id if type(given_id) in (int, str) else None
    if "method" not in envelope and ("result" in envelope or "error" in envelope):
        return _response(request_id, envelope)
    method = rawjson.string(envelope.get("method"))
    if method is None or plain(envelope.get("jsonrpc")) != "2.0":
        cause = 'A request needs "jsonrpc": "2.0" and a "method" that is a string'
        return Malformed(INVALID_REQUEST, cause, request_id)
    params = _object_or_null(envelope.get("params"))
    if params is None:
        return Malformed(INVALID_PARAMS, '"params" must be an object', request_id)
    if "id" not in envelope:
        return Notification(method, params)
    if request_id is None:
        return Malformed(INVALID_REQUEST, 'An "id" must be a string or an integer')
    return Request(request_id, method, params)


def _response(request_id: RequestId | None, envelope: Fields) -> Response | Malformed:
    is_error = plain(envelope.get("error")) is not None
    body = _object_or_null(envelope.get("error" if is_error else "result"))
    if body is None:
        return Malformed(INVALID_REQUEST, "An answer must be an object", request_id, True)
    return Response(request_id, Answer(body, is_error))


def _object_or_null(value: Raw | None) -> Fields | None:
    fields = as_object(value)
    return {} if fields is None and plain(value) is None else fields


_SCALAR = rb'(?:"(?:[^"\\]|\\.)*+"|[\w.+-]++)'
_MEMBER = re.compile(rb'"(\w+)"\s*:\s*(' + _SCALAR + rb")?")
# A number that ends with the bytes at hand may be the start of a longer one.
_PAIR = rb'\s*"\w+"\s*:\s*' + _SCALAR + rb'(?:(?<=")|(?=[\s,}]))\s*'
_OPENING_MEMBERS = re.compile(rb"\s*\{(?:" + _PAIR + rb",)*(?:" + _PAIR + rb'|\s*"\w+"\s*:)?')
_CLOSING_MEMBERS = re.compile(rb"(?:," + _PAIR + rb")+\}\s*\Z")


def unreadable(code: int, cause: str, head: bytes, tail: bytes) -> Malformed:
    """Finds the id of a message that cannot be parsed, so that the right call hears of it.

    The scalar members that open or close a message are certainly its own, however the middle
    is nested. An id anywhere else is not guessed at.
    """
    edges = (_OPENING_MEMBERS.match(head), _CLOSING_MEMBERS.search(tail))
    found = dict(member for edge in edges if edge for member in _MEMBER.findall(edge[0]))
    try:
        given_id = plain(Raw(found.get(b"id", b"null")))
    except ValueError:
        given_id = None
    request_id = given_id if type(given_id) in (int, str) else None
    return Malformed(code, cause, request_id, b"result" in found or b"error" in found)


def serialize(message: Message, *, method_last: bool = False) -> bytes:
    """The message on one line, without a line end."""
    envelope: Fields = {"jsonrpc": "2.0"}
    if not isinstance(message, Notification):
        envelope["id"] = message.id
    if isinstance(message, Response):
        envelope["error" if message.answer.is_error else "result"] = message.answer.body
    else:
        if not method_last:
            envelope["method"] = message.method
        if message.params:
            envelope["params"] = message.params
        envelope["method"] = message.method
    data = encode(envelope)
    if b"\n" in data or b"\r" in data:  # In valid JSON these can only be spacing.
        data = data.translate(None, b"\r\n")
    return data
