"""The words in which metrics, spans and the log all describe a call."""

from onceward.core.operation import Code
from onceward.core.text import one_line
from onceward.engine import Call, Waiter
from onceward.engine.call import Outcome

OTHER = "(other)"


def tool_of(call: Call) -> str:
    """A name that the server does not list is the caller's own text, and is never repeated."""
    is_listed = call.backend.server.has_listed(call.tool, call.origin)
    return one_line(call.tool, 128) if is_listed else OTHER


def ending_of(waiter: Waiter, outcome: Outcome | None) -> tuple[str, str, bool]:
    """The state and the code that the caller heard, and whether an earlier call did the work."""
    if outcome is None:
        return "abandoned" if waiter.has_left else "refused", "", False
    if outcome.code is Code.KEY_REUSED:  # Its operation is that of some other call.
        return "refused", outcome.code, False
    return outcome.operation.state, outcome.code or "", outcome.replayed
