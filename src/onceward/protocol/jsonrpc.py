"""JSON-RPC messages: bytes in, typed messages out, and back."""

import re
from typing import Any

from msgspec import UNSET, DecodeError, Raw, Struct, UnsetType
from msgspec.json import Decoder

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

_CR, _LF = b"\r\n"

RequestId = int | str


class Answer(Struct, frozen=True, gc=False):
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


INTERNAL = error(INTERNAL_ERROR, "Internal error in Onceward: its log has more")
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


class Request(Struct, frozen=True, gc=False):
    id: RequestId
    method: str
    params: Fields


class Notification(Struct, frozen=True):
    method: str
    params: Fields


class Response(Struct, frozen=True, gc=False):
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


class _Envelope(Struct, gc=False):
    """The members of a message. Its params, result or error are opened one level deep."""

    jsonrpc: Any = None
    id: Any = UNSET
    method: Any = UNSET
    # A bool stands for anything that is neither an object nor null.
    params: dict[str, Raw] | bool | None = None
    result: dict[str, Raw] | bool | UnsetType | None = UNSET
    error: dict[str, Raw] | bool | UnsetType | None = UNSET


_ENVELOPE = Decoder(_Envelope)


def read(data: bytes | Oversized, limit: int = 0) -> Incoming | list[Incoming]:
    """One message, or a list for a batch. Never raises. `limit` is what an Oversized exceeded."""
    if isinstance(data, Oversized):
        cause = f"The message is larger than the limit of {limit} bytes (max_message)"
        cause = NO_MEMORY if data.lacked_memory else cause
        return unreadable(INVALID_REQUEST, cause, data.head, data.tail)
    try:
        if len(data) > 2 * MAX_DEPTH and rawjson.nests_deeper_than(data, MAX_DEPTH):
            cause = f"The message is nested deeper than the limit of {MAX_DEPTH} levels"
            return unreadable(INVALID_REQUEST, cause, data[:EDGE], data[-EDGE:])
        if not data.isascii():
            data.decode()
        try:
            return _classify(_ENVELOPE.decode(data))
        except DecodeError:  # A batch, a member of the wrong type, or half a surrogate pair.
            parts = rawjson.split(data)
        if type(parts) is list and parts:
            return [_classify(_envelope_of(as_object(part))) for part in parts]
        return _classify(_envelope_of(parts if type(parts) is dict else None))
    except ValueError as fault:
        cause = "is not valid UTF-8" if isinstance(fault, UnicodeError) else f"is not JSON: {fault}"
        return unreadable(PARSE_ERROR, f"The message {cause}", data[:EDGE], b"")
    except MemoryError:
        return unreadable(INVALID_REQUEST, NO_MEMORY, data[:EDGE], data[-EDGE:])


parse = read  # For bytes that were under no limit.


def _envelope_of(fields: Fields | None) -> _Envelope | None:
    """What the typed decoder would have made of an object that it refused."""
    if fields is None:
        return None
    known = {name: plain(fields[name]) for name in fields.keys() & {"jsonrpc", "id", "method"}}
    for name in fields.keys() & {"params", "result", "error"}:
        body = as_object(fields[name])
        known[name] = False if body is None and plain(fields[name]) is not None else body
    return _Envelope(**known)


def _classify(envelope: _Envelope | None) -> Incoming:
    if envelope is None:
        return Malformed(INVALID_REQUEST, "A message must be a JSON object")
    request_id = envelope.id if type(envelope.id) in (int, str) else None
    method, params, failure = envelope.method, envelope.params, envelope.error
    if method is UNSET and (envelope.result is not UNSET or failure is not UNSET):
        is_error = failure is not UNSET and failure is not None
        body = failure if is_error else envelope.result
        if isinstance(body, bool):
            return Malformed(INVALID_REQUEST, "An answer must be an object", request_id, True)
        return Response(request_id, Answer(body or {}, is_error))
    if type(method) is not str or envelope.jsonrpc != "2.0":
        cause = 'A request needs "jsonrpc": "2.0" and a "method" that is a string'
        return Malformed(INVALID_REQUEST, cause, request_id)
    if isinstance(params, bool):
        return Malformed(INVALID_PARAMS, '"params" must be an object', request_id)
    if envelope.id is UNSET:
        return Notification(method, params or {})
    if request_id is None:
        return Malformed(INVALID_REQUEST, 'An "id" must be a string or an integer')
    return Request(request_id, method, params or {})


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
    envelope: Fields
    if isinstance(message, Response):
        name = "error" if message.answer.is_error else "result"
        envelope = {"jsonrpc": "2.0", "id": message.id, name: message.answer.body}
    else:
        envelope = {"jsonrpc": "2.0"}
        if isinstance(message, Request):
            envelope["id"] = message.id
        if not method_last:
            envelope["method"] = message.method
        if message.params:
            envelope["params"] = message.params
        envelope["method"] = message.method
    data = encode(envelope)
    if _LF in data or _CR in data:  # In valid JSON these can only be spacing.
        data = data.translate(None, b"\r\n")
    return data
