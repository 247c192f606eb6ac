"""What a check can say."""

from enum import StrEnum

from msgspec import Struct


class Level(StrEnum):
    OK = "ok"
    NOTE = "note"
    WARNING = "warning"
    FAULT = "fault"


class Finding(Struct, frozen=True):
    level: Level
    code: str
    cause: str
    fix: str | None = None
    tools: tuple[str, ...] = ()  # Those that it is about.


class Section(Struct, frozen=True):
    subject: str
    findings: list[Finding]


def ok(code: str, cause: str) -> Finding:
    return Finding(Level.OK, code, cause)


def warning(code: str, cause: str, fix: str) -> Finding:
    return Finding(Level.WARNING, code, cause, fix)


def fault(code: str, cause: str, fix: str) -> Finding:
    return Finding(Level.FAULT, code, cause, fix)
