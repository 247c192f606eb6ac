"""W3C trace context, which has the same two names in headers, in `_meta` and in a packet."""

import re
from collections.abc import Mapping
from typing import Any

from onceward.protocol.rawjson import Fields, string

PARENT, STATE = "traceparent", "tracestate"
PATTERNS = {
    PARENT: "[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}(?:-[!-~]{1,200})?",
    STATE: "[ -~]{0,4096}",
}


def found_in(carrier: Mapping[str, Any]) -> dict[str, str]:
    """The well-formed fields, which are safe in a header. `tracestate` needs a `traceparent`."""
    found = {
        name: value
        for name, pattern in PATTERNS.items()
        if (value := string(carrier.get(name))) and re.fullmatch(pattern, value)
    }
    return found if PARENT in found else {}


def continued(meta: Fields, headers: Mapping[str, str]) -> Fields:
    """Adds the HTTP request's trace context to `_meta`, unless the message has its own."""
    return meta if PARENT in meta else meta | found_in(headers)
