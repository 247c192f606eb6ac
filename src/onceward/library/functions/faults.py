"""Tells which of a function's exceptions leave it open whether its write happened."""

import asyncio
import re
from collections.abc import Iterator

from onceward.core import error_wording

# HTTP and database clients have classes of their own, and importing each would be absurd.
_LOST = re.compile(
    r"Time[dD]?[oO]ut|DeadlineExceeded|Connection(?!Config)|Disconnect|IncompleteRead"
    r"|(Transport|Network|RemoteProtocol|ChunkedEncoding|ClientPayload|ClientOS|URL|SSLEOF)Error"
    r"|(Closed|Broken)ResourceError|EndOfStream|^ProtocolError"
)
# Database drivers, gRPC and botocore have one class for all faults, so only its words can tell.
_OF_ANY_CAUSE = {"OperationalError", "InterfaceError", "RpcError", "ClientError"}
_GATEWAY_STATUSES = (502, 503, 504)


def leaves_doubt(error: BaseException) -> bool:
    """Whether it, or any exception that led to it, is a timeout or a lost connection."""
    return any(map(_is_lost, _with_causes(error, set())))


def _with_causes(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    if error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        inner = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        for cause in (error.__cause__, error.__context__, *inner):
            yield from _with_causes(cause, seen)


def _is_lost(error: BaseException) -> bool:
    if isinstance(error, TimeoutError | ConnectionError | asyncio.CancelledError):
        return True
    holders = error, getattr(error, "response", None), getattr(error, "error", None)
    names = "status_code", "status", "http_status", "code"
    codes = [it for each in holders for name in names if type(it := getattr(each, name, 0)) is int]
    for code in filter(None, codes):
        if code in _GATEWAY_STATUSES or error_wording.is_forwarding_failure(code, str(error)):
            return True
    if type(error).__name__ == "HTTPError":  # In urllib that is an answer, but also a URLError.
        return False
    names_it = {kind.__name__ for kind in type(error).__mro__}
    if names_it & _OF_ANY_CAUSE and error_wording.leaves_doubt(str(error)):
        return True
    return any(name == "OutcomeUnknown" or _LOST.search(name) for name in names_it)
