"""What a held call is told. An earlier call's text is always quoted as JSON, and cut short."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from onceward.core.operation import ACTIVE, Operation, Pause, State
from onceward.core.text import printable, seconds
from onceward.protocol.jsonrpc import Answer
from onceward.protocol.rawjson import Fields, canonical, encode, items, members, string

MOST_WRITES, MOST_DIFFERENCES = 3, 5
LONGEST_QUOTE, LONGEST_VALUE = 300, 80  # Characters.

RESTARTED = (
    "The server was restarted after your last write, and has forgotten whatever it kept only in "
    "memory, such as an open page or a chosen project"
)


class Unheard(Struct, frozen=True):
    """An earlier write, with as much of it as this caller may see."""

    operation: Operation
    age: float  # Since it was called.
    arguments: Fields | None  # None if they are no longer stored.
    answer: str | None


def words_of(answer: Answer) -> str:
    if answer.is_error:
        return answer.error_message
    texts = (string(members(block).get("text")) for block in items(answer.body.get("content")))
    structured = answer.body.get("structuredContent")
    return "\n".join(filter(None, texts)) or (encode(structured).decode() if structured else "")


def quote(words: str) -> str:
    return _quoted(_cut(words, LONGEST_QUOTE))


def hold(call: Operation, arguments: Fields, shown: Sequence[Unheard], count: int) -> str:
    """`shown` are the latest of `count` earlier writes."""
    parts = [_story(call, arguments, earlier) for earlier in shown]
    if count > len(shown):
        parts.append(f"Earlier calls that are also unheard: {count - len(shown)}")
    return ". ".join(parts)


def like_unknown(earlier: Operation, credentials: str) -> str:
    """For a call that is not sent, since it may repeat an unknown write."""
    difference = "a key or request id" if earlier.fits(credentials) else "its server's credentials"
    return f"This call was not sent, since it differs from that one only in {difference}"


def _story(call: Operation, arguments: Fields, earlier: Unheard) -> str:
    operation = earlier.operation
    places = [
        place
        for place, differs in [
            ("in another conversation", _differ(operation.conversation, call.conversation)),
            ("with other credentials", not operation.fits(call.credentials)),
            (
                "from another folder or command",
                operation.server_fingerprint != call.server_fingerprint,
            ),
        ]
        if differs
    ]
    where = f" {' and '.join(places)}" if places else ""
    given = (
        "" if earlier.arguments is None else f" with {_quoted(earlier.arguments, LONGEST_QUOTE)}"
    )
    parts = [
        f"{operation.tool} was called {seconds(max(earlier.age, 0))} ago{where}{given}",
        f"That call ({operation.id}) {_fate(operation)}",
    ]
    if earlier.answer:
        parts.append(f"Its answer, quoted: {quote(earlier.answer)}")
    if operation.digest == call.digest:
        parts.append("This call has the same arguments")
    elif earlier.arguments is not None:
        parts.append(_comparison(earlier.arguments, arguments, operation.redacted))
    return ". ".join(parts)


def _differ(one: str | None, other: str | None) -> bool:
    return None not in (one, other) and one != other


def _fate(operation: Operation) -> str:
    if operation.pause is Pause.APPROVAL:
        return "waits for a person's approval"
    if operation.state in ACTIVE:
        return "is still running"
    if operation.state is State.UNKNOWN:
        return "may or may not have happened: check before you repeat it"
    if operation.failed_in_doubt:
        return "failed, but may have taken effect: check before you repeat it"
    return "failed" if operation.state is State.FAILED else "succeeded"


def _comparison(before: Fields, now: Fields, is_redacted: bool) -> str:
    if found := _differences(before, now):
        return f"This call differs: {found}"
    return "This call has the same arguments" + (", but for redacted ones" if is_redacted else "")


def _differences(before: Fields, now: Fields) -> str:
    found = []
    for name in before | now:
        label = _quoted(_cut(name, LONGEST_VALUE))
        if name not in now:
            found.append(f"{label} is left out")
        elif name not in before or canonical(before[name]) != canonical(now[name]):
            found.append(f"{label} is now {_quoted(now[name], LONGEST_VALUE)}")
        if len(found) > MOST_DIFFERENCES:
            return ", ".join([*found[:-1], "and more"])
    return ", ".join(found)


def _quoted(value: Any, limit: int = 2 * LONGEST_QUOTE) -> str:
    """A value that is too long is cut, and quoted again as a string, so that its end is plain."""
    text = canonical(value).decode(errors="replace")
    if len(text) > limit:
        text = encode(_cut(string(value) or text, limit)).decode(errors="replace")
    return printable(text)


def _cut(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"
