"""The kinds of single value. No message quotes a value, because any of them may be a secret."""

import base64
import re
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from msgspec import structs

from onceward.config import units
from onceward.config.kinds import Value
from onceward.core import budgets
from onceward.core.approvers import Approver
from onceward.core.callers import is_principal, is_scope
from onceward.core.expressions import Condition, Expression, Template, fields_read
from onceward.core.hosts import is_confidential
from onceward.core.model_clients import AnswerWithin
from onceward.core.operation import Effect
from onceward.core.policy import OPERATION_FIELDS, CallerRate, Rule

T = TypeVar("T")
_STRING = {"type": "string"}
_AMOUNT = {"type": ["number", "string"]}
_SWITCH = {"type": ["boolean", "string"]}
_AFTER_READ = ("args", "result", "operation")


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError
    if "\0" in value:
        raise ValueError("it holds a NUL character")
    if any("\ud800" <= character <= "\udfff" for character in value):
        raise ValueError("it is not valid Unicode; save the file as UTF-8")
    return value


def _word(value: Any) -> str:
    """Text, or an integer or boolean as text. A fraction is refused: 3.10 would become 3.1."""
    if isinstance(value, int) and abs(value) < 2**64:
        return str(value).lower()
    return _text(value)


def _matching(expected: str, pattern: str, tidy: Callable[[str], str] = str) -> Value:
    def parse(value: Any) -> str:
        text = tidy(_text(value))
        if not text and not re.fullmatch(pattern, text):
            raise ValueError("it is empty")
        if not re.fullmatch(pattern, text):
            raise ValueError
        return text

    return Value(expected, _STRING, parse)


def _switch(value: Any) -> bool | None:
    """Text is taken too, because that is what a `${VAR}` gives."""
    if isinstance(value, str):
        return {"true": True, "false": False}.get(value.strip().lower())
    return value if isinstance(value, bool) else None


def _itself(value: T) -> T:
    return value


def _needed(value: T | None) -> T:
    if value is None:
        raise ValueError
    return value


def count(least: int) -> Value:
    def parse(value: Any) -> int:
        if isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,10}\s*", value):
            value = int(value)
        if type(value) not in (int, float) or not least <= value < 2**31 or value % 1:
            raise ValueError
        return int(value)

    return Value(f"a whole number, {least} or more", {"type": "integer", "minimum": least}, parse)


def choice(*names: str, build: Callable[[str], Any] = str) -> Value:
    def parse(value: Any) -> Any:
        # TOML reads a revision without quotes as a date.
        name = value.isoformat() if hasattr(value, "isoformat") else _text(value).strip().lower()
        if name not in names:
            raise ValueError
        return build(name)

    return Value("one of " + ", ".join(f'"{name}"' for name in names), {"enum": names}, parse)


GUARD = choice("auto", "exact", "careful")
TRANSPORT = choice("auto", "sse", "streamable", build=lambda name: None if name == "auto" else name)


def _time_limit(value: Any) -> float:
    return _needed(units.duration(value) or None)


def _says(value: Any, word: str) -> bool:
    return isinstance(value, str) and value.strip().lower() == word


def _answer_within(value: Any) -> AnswerWithin:
    if value is False or _says(value, "off"):
        return None
    return "auto" if _says(value, "auto") else _time_limit(value)


def _operation_tool(value: Any) -> bool | str:
    switch = False if _says(value, "off") else _switch(value)
    if switch is None and not re.fullmatch(r"(?!onceward_plan$)[A-Za-z0-9_-]{1,64}", _text(value)):
        raise ValueError
    return _text(value) if switch is None else switch


def _url(value: Any) -> str:
    url = _text(value).strip()
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:  # Its text may quote a password.
        valid = False
    if not valid or not url.isprintable():
        raise ValueError
    return url


def _confidential_url(value: Any) -> str:
    url = _url(value)
    return _needed(url if is_confidential(url) and url.isascii() and '"' not in url else None)


def _public_url(value: Any) -> str:
    return str(ORIGIN.parse(_confidential_url(value)))


def _text_that(is_valid: Callable[[str], bool], expected: str) -> Value:
    return Value(expected, _STRING, lambda v: _needed(v if is_valid(_text(v)) else None))


def _header_value(value: Any) -> str:
    text = _word(value).strip()
    if re.search(r"[\x00-\x08\x0a-\x1f\x7f]", text):
        raise ValueError("a header cannot hold a line break or a control character")
    return text


def _check_names(compiled: Expression | Template, known: tuple[str, ...]) -> None:
    """A misspelt variable would otherwise show only when a call is refused."""
    if unknown := sorted(compiled.names.difference(known)):
        raise ValueError(f"there is no variable `{unknown[0]}` here, only {_listed(known)}")
    for source in compiled.expressions:
        for field in fields_read(source, "operation") if "operation" in compiled.names else ():
            if field and field not in OPERATION_FIELDS:
                offered = _listed(OPERATION_FIELDS)
                raise ValueError(f"`operation` has no field `{field}`, only {offered}")


def _listed(names: tuple[str, ...]) -> str:
    *others, last = (f"`{name}`" for name in names)
    return f"{', '.join(others)} and {last}" if others else last


def _condition(value: Any, known: tuple[str, ...] = ("args",)) -> Condition:
    condition = Condition(_without_braces(value, "a condition"))
    _check_names(condition, known)
    return condition


def _without_braces(value: Any, subject: str) -> str:
    if _text(value).lstrip().startswith("{{"):
        raise ValueError(f"{subject} is written without `{{{{ }}}}`")
    return _text(value)


def _error_condition(value: Any) -> Condition:
    source = _word(value) if isinstance(value, bool) else value
    return _condition(source, (*_AFTER_READ, "error", "text"))


def _result_expression(value: Any) -> Expression:
    expression = Expression(_without_braces(value, "this expression"))
    _check_names(expression, _AFTER_READ)
    return expression


def _template(value: Any, known: tuple[str, ...] = ("args",)) -> Template:
    template = Template(value)
    _check_names(template, known)
    return template


def _arguments(value: Any, known: tuple[str, ...] = ("args", "operation")) -> Template:
    if not isinstance(value, dict) and not _text(value).startswith("{{"):
        raise ValueError
    return _template(value, known)


def _switch_or_condition(value: Any) -> Condition | bool:
    switch = _switch(value)
    return _condition(value) if switch is None else switch


def _number(value: Any) -> Decimal:
    if isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,100}(\.[0-9]{1,100})?\s*", value):
        return Decimal(value.strip())
    return budgets.as_amount(value)


def _of_call(value: Any) -> Expression:
    expression = Expression(_without_braces(value, "this expression"))
    _check_names(expression, ("args", "principal"))
    return expression


def _secret(value: Any) -> bytes:
    try:
        return _needed(base64.b64decode(_text(value).removeprefix("whsec_"), validate=True) or None)
    except ValueError:
        raise ValueError from None


def _rule(value: Any) -> Rule:
    # A condition that was taken for a glob would match nothing, and so deny nothing.
    if re.search(r"""^!|^args[.\[]|[\s()<>=&|'"]""", _text(value)):
        return Rule(when=_condition(value))
    return Rule(tool=NAME.parse(value))


def one_rule(*, glob: bool) -> Value:
    """`allow` or `deny` with no list: true picks every call, and false none."""

    def parse(value: Any) -> tuple[Rule, ...]:
        switch = _switch(value)
        if switch is not None:
            return (Rule(),) if switch else ()
        return (_rule(value) if glob else Rule(when=_condition(value)),)

    expected = "a list of rules, a CEL condition, true or false"
    return Value(expected, _SWITCH, parse, lambda function: (Rule(when=function),))


NAME = _matching("a name, in quotes", r"[^\x00-\x1f\x7f-\x9f]+")
PATH = _matching("a path, in quotes", r".+", str.strip)
PREFIX = _matching('letters, digits, "_", "-" and "."', r"[A-Za-z0-9_.-]*")
TOOL_NAME = _matching(
    'up to 60 letters, digits, "_" and "-", not beginning with "onceward_"',
    r"(?!onceward_)[A-Za-z0-9_-]{1,60}",
)
VARIABLE_NAME = _matching('a variable\'s name, with no "="', r"[^=]+")
HEADER_NAME = _matching("a header's name", r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
HOST = _matching('a host, such as "mcp.example.com"', r"[^\s/]+", lambda text: text.strip().lower())
ORIGIN = _matching(
    'an origin, such as "https://app.example.com"',
    r"[a-z][a-z0-9+.-]*://[^\s/]+",
    lambda text: text.strip().lower().removesuffix("/"),
)
WORD = Value("text, in quotes", {"type": ["string", "integer", "boolean"]}, _word)
HEADER_VALUE = Value(WORD.expected, WORD.json_schema, _header_value)
URL = Value("an http:// or https:// URL", _STRING, _url)
CONFIDENTIAL_URL = Value("an https:// URL, or http:// on loopback", _STRING, _confidential_url)
PUBLIC_URL = Value(
    'an https:// URL with no path, as "https://mcp.example.com"', _STRING, _public_url
)
DOCUMENT = Value(
    "a path, or an http:// or https:// URL",
    _STRING,
    lambda value: _url(value) if "://" in _text(value) else PATH.parse(value),
)
FILE_PATH = Value(PATH.expected, _STRING, lambda value: Path(PATH.parse(value)))
PRINCIPAL = _text_that(is_principal, '1 to 255 printable characters, other than "local"')
SCOPE = _text_that(is_scope, "one scope, in ASCII with no space, quote or backslash")
BOOLEAN = Value("true or false", {"type": "boolean"}, lambda value: _needed(_switch(value)))
DURATION = Value(
    'a duration, such as 30, "30s" or "1m30s"', _AMOUNT, lambda v: _needed(units.duration(v))
)
TIME_LIMIT = Value('a duration above zero, such as 30, "30s" or "1m30s"', _AMOUNT, _time_limit)
ANSWER_WITHIN = Value(f'"auto", "off" or {TIME_LIMIT.expected}', _AMOUNT, _answer_within)
OPERATION_TOOL = Value(
    'true, false, "off", or a new name of up to 64 letters, digits, "_" and "-"',
    _SWITCH,
    _operation_tool,
)
SIZE = Value('a size, such as "500 MB" or "2GiB"', _AMOUNT, lambda v: _needed(units.size(v)))
RATE = Value('a rate, such as "10/s" or "5/30s"', _STRING, lambda v: _needed(units.rate(v)))
EVERY_CALLERS_RATE = Value(RATE.expected, _STRING, lambda v: (CallerRate(RATE.parse(v)),))
EFFECT = choice(*Effect, build=Effect)
CONDITION = Value("a CEL condition, in quotes", _STRING, _condition, _itself)
RESULT_CONDITION = Value(CONDITION.expected, _STRING, lambda v: _condition(v, _AFTER_READ))
ERROR_CONDITION = Value(CONDITION.expected, _SWITCH, _error_condition)
RESULT = Value("a CEL expression, in quotes", _STRING, _result_expression)
APPROVAL = Value("true, false or a CEL condition", _SWITCH, _switch_or_condition, _itself)
LOCK = Value("a lock's name, in quotes", _STRING, lambda v: _template(PATH.parse(v)), _itself)
ARGUMENTS = Value("a table of arguments", {"type": ["object", "string"]}, _arguments)
_IN_UNDO = (*_AFTER_READ, "before")
UNDO_CONDITION = Value(CONDITION.expected, _STRING, lambda v: _condition(v, _IN_UNDO))
UNDO_ARGUMENTS = structs.replace(ARGUMENTS, parse=lambda v: _arguments(v, _IN_UNDO))
UNDO_CHECK = Value(CONDITION.expected, _STRING, lambda v: _condition(v, (*_IN_UNDO, "undo")))
UNDO_CHECK_ARGUMENTS = structs.replace(
    ARGUMENTS, parse=lambda v: _arguments(v, (*_IN_UNDO, "undo"))
)
NUMBER = Value("a number, 0 or more", _AMOUNT, _number)
OF_CALL = Value("a CEL expression, in quotes", _STRING, _of_call, _itself)
AMOUNT = Value(
    "a number, or a CEL expression in quotes",
    _AMOUNT,
    lambda value: _of_call(value) if isinstance(value, str) else _number(value),
    _itself,
)
APPROVER = Value("a principal, or a table", _STRING, lambda value: Approver(NAME.parse(value)))
HOOK_SECRET = Value('"whsec_" and then base64', _STRING, _secret)
PRESET_NAMES = ("filesystem", "git", "memory", "sqlite", "playwright", "chrome-devtools")
PRESET = choice(*PRESET_NAMES)
RULE = Value(
    "a tool glob, or a table of `tool`, `effect`, `when`, `principal` and `scope`", _STRING, _rule
)
