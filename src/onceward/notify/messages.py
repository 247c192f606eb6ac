"""What a hook is sent. A tool's text stays text: it can mention nobody, and make no link."""

import base64
import hashlib
import hmac
import re
from collections import Counter
from collections.abc import Sequence

from msgspec import Raw, Struct

from onceward.core.needs import HEADLINES, Need
from onceward.core.text import one_line, timestamp
from onceward.ledger.alerts import Event
from onceward.protocol.rawjson import Fields, encode, members, plain, string

SUMMARY, TEST = "summary", "test"  # The types of message that are no single need.


class Message(Struct, frozen=True):
    id: str  # The same in each try.
    event: Fields
    headline: str  # In our own words only.
    lines: tuple[str, ...]  # These hold other people's text.
    page: str  # Of the console.

    @property
    def summary(self) -> str:
        return one_line(": ".join([f"Onceward: {self.headline}", *self.lines[:1]]), 300)


def of_event(event: Event, payloads: Fields) -> Message:
    need, data = Need(event.type), members(Raw(event.data)) | payloads
    page = need.page(event.subject)
    return Message(event.id, _as_json(event, data), HEADLINES[need], _lines(need, data), page)


def of_flood(events: Sequence[Event], dropped: int, now: float) -> Message:
    """It has every event whole, so that a program loses nothing by it."""
    counts = Counter(event.type for event in events)
    listed = [{"id": each.id, **_as_json(each, Raw(each.data))} for each in events]
    data = {"counts": dict(counts), "dropped": dropped, "events": listed}
    lines = [f"{HEADLINES[Need(kind)]}: {count}" for kind, count in counts.items()]
    lines += [f"Older events that were not kept: {dropped}"] if dropped else []
    name = hashlib.sha256(encode([[each.id for each in events], dropped])).hexdigest()[:32]
    event = {"type": SUMMARY, "timestamp": timestamp(now), "data": data}
    return Message(name, event, f"{len(events) + dropped} things need a person", tuple(lines), "")


def of_test(name: str, now: float) -> Message:
    event = {"type": TEST, "timestamp": timestamp(now), "data": {}}
    return Message(name, event, "This is a test, and nothing needs you", (), "")


def _as_json(event: Event, data: object) -> Fields:
    return {"type": event.type, "timestamp": timestamp(event.at), "data": data}


def _lines(need: Need, data: Fields) -> tuple[str, ...]:
    def text(name: str) -> str:
        return string(data.get(name)) or ""

    title = (
        "/".join(filter(None, map(text, ("server", "tool", "tools")))) or text("name") or text("id")
    )
    title += f", for {who}" if (who := text("by") or text("principal")) not in ("", "local") else ""
    detail = text("health") or ("" if need is Need.APPROVAL else text("detail"))
    if need is Need.BUDGET_SPENT and "left" in data:
        detail = f"{encode(data['left']).decode()} of {encode(data['limit']).decode()} is left"
    arguments = encode(plain(data["arguments"])).decode() if data.get("arguments") else ""
    return tuple(one_line(line, 1000) for line in (title, arguments, detail) if line)


def for_slack(message: Message, console: str | None) -> Fields:
    """Slack shows a block of plain text as it is. Only our own words and link are markup."""
    heading = f"*{message.headline}*"
    if console:
        heading += f" <{_escaped(console)}#/{message.page}|Open it>"
    blocks: list[Fields] = [{"type": "section", "text": {"type": "mrkdwn", "text": heading}}]
    lines = [_escaped(_inert(line)) for line in message.lines]
    for line in lines:
        blocks.append(
            {"type": "section", "text": {"type": "plain_text", "text": line[:3000], "emoji": False}}
        )
    # For a phone's notice, and for other chat programs that take Slack's format without blocks.
    text = "\n".join([heading, *(f"`{line}`" for line in lines)])
    return {"text": text, "blocks": blocks, "unfurl_links": False, "unfurl_media": False}


def _escaped(text: str) -> str:
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _inert(text: str) -> str:
    """A space of no width breaks a mention or an address. A backtick would end the quote."""
    return re.sub(r"@|:(?=//)", "\\g<0>\u200b", text).replace("`", "'")


def signed(message_id: str, body: bytes, secret: bytes | None, now: float) -> dict[str, str]:
    """The headers of Standard Webhooks."""
    headers = {"webhook-id": message_id, "webhook-timestamp": str(int(now))}
    if secret:
        content = f"{message_id}.{int(now)}.".encode() + body
        signature = base64.b64encode(hmac.digest(secret, content, "sha256")).decode()
        headers["webhook-signature"] = f"v1,{signature}"
    return headers
