"""The keys of a conversation's writes, so that running it again repeats none of them.

A write's key is its conversation, its tool, its arguments and a number. Equal calls take the
lowest number that is free. A call keeps its number if it ends with an answer. Otherwise it gives
the number back, so the next equal call is its retry.
"""

import itertools
import re
from collections.abc import Container, Mapping, Sequence

from msgspec import Struct

from onceward.core.holds import History
from onceward.core.operation import ANSWERED, Code, Operation, State
from onceward.core.repeats import COUNTED

NOTICE = "Onceward: "  # Starts whatever an adapter tells a model in place of a tool's result.
NOT_RUN_AGAIN = "Onceward did not run this call again."  # Starts a result that was replayed.

_NOTICE = re.compile(rf"(?s){NOTICE}([A-Z_]+): .*Operation ([0-9a-f-]{{36}})\.")


def free_key(digest: str, taken: Container[str]) -> str:
    """`digest` is of the conversation, the tool and the arguments."""
    keys = (f"{COUNTED}{digest}:{number}" for number in itertools.count())
    return next(key for key in keys if key not in taken)


def keeps_key(write: Operation) -> bool:
    """A caller whose result could not be stored got only an error, and may well try again."""
    return write.state in ANSWERED and write.code is not Code.INVALID_RESULT


class Message(Struct, frozen=True):
    """One call to a tool in a framework's history, with what the model was told of it."""

    source: str  # The call's id, as an operation records it.
    digest: str
    result: str | None  # None if it has no result yet.
    is_error: bool = False


def recount(
    turns: Sequence[Sequence[Message]], place: int, writes: Sequence[Operation]
) -> tuple[str, History]:
    """The key of a call in the last turn, and what the model has heard of earlier ones.

    `turns` has the model's calls to one tool, and `writes` is what the ledger has of that tool in
    this conversation. The calls of one turn run together, so each takes a number of its own.
    """
    by_key: Mapping[str | None, Operation] = {write.key: write for write in writes}
    heard: dict[str, Operation] = {}
    notices, keys = set(), list[str]()
    for turn in turns:
        keys = []
        for message in turn:
            keys.append(free_key(message.digest, {*heard, *keys}))
        for key, message in zip(keys, turn, strict=True) if turn is not turns[-1] else ():
            if notice := _NOTICE.match(message.result or ""):
                notices.add(notice[2])
            if (write := by_key.get(key)) and _is_answer(message, notice, write, notices):
                heard[key] = write
    # A write from before one that the history has was trimmed from it, and not lost.
    since = max((write.created_at for write in heard.values()), default=0)
    lacks = [
        write.id
        for write in writes
        if write.state in (*ANSWERED, State.UNKNOWN)
        and write.created_at >= since
        and not (write.key in heard or write.key in keys)
    ]
    results = frozenset(write.id for write in heard.values())
    return keys[place], History(results, frozenset(notices), tuple(lacks))


def _is_answer(
    message: Message, notice: re.Match[str] | None, write: Operation, noticed: Container[str]
) -> bool:
    """A framework may close a call that a crash cut short with an error of its own.

    Not every framework marks its errors. So a success is heard only by the call that made it, or by
    one that was given its result. An earlier, equal call may merely have been refused.
    """
    if message.result is None or not keeps_key(write):
        return False
    if notice:
        return notice[1] == Code.RESULT_EXPIRED
    if write.state is State.FAILED:
        return True
    was_given = write.id in noticed or write.id in message.result or NOT_RUN_AGAIN in message.result
    return not message.is_error and (message.source == write.source or was_given)
