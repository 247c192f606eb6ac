"""Reads a tool's settings from Python, where a function may stand for an expression."""

import datetime
import inspect
import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from msgspec import Raw

from onceward.config import schema
from onceward.config.errors import Invalid, dotted
from onceward.config.kinds import Reader
from onceward.core.expressions import Computed, Template, Variables
from onceward.library.errors import UsageError
from onceward.library.functions.running import CurrentOperation
from onceward.library.functions.values import Signature, as_json
from onceward.protocol.rawjson import plain

log = logging.getLogger(__name__)

UNDO = ":undo"  # Follows a function's name.

_ON_ERRORS = ("not_done_when", "unknown_when")
_READS = ("reconcile", "require")


class Rule:
    """A function that takes any of a tool's arguments by name, and any of `offered`."""

    def __init__(
        self,
        setting: str,
        function: Callable[..., Any],
        tool: Signature | None,
        offered: Collection[str] = (),
    ) -> None:
        self.function, self._tool = function, tool
        self.name = getattr(function, "__name__", setting)
        self.is_async = inspect.iscoroutinefunction(function)
        parameters = inspect.signature(function).parameters.values()
        self._takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self._wanted = {it.name: it for it in parameters if it.kind is not it.VAR_KEYWORD}
        known = [*tool.stored, *offered] if tool else self._wanted
        for name, parameter in self._wanted.items():
            if name not in known and parameter.default is parameter.empty:
                names = ", ".join(f"`{each}`" for each in known)
                raise UsageError(f"`{setting}` takes `{name}`, but can be given only {names}")

    def takes(self, name: str) -> bool:
        """Whether it is offered this, and not an argument of the same name."""
        return name in self._wanted and not (self._tool and name in self._tool.stored)

    def __call__(self, arguments: Mapping[str, Any], **offered: Any) -> Any:
        given = {name: value for name, value in offered.items() if name in self._wanted}
        tool = self._tool
        stored = tool.stored if tool else {}
        for name in {**arguments, **stored}:
            if self._takes_all or name in self._wanted:
                given[name] = (
                    tool.argument(name, arguments) if tool and name in stored else arguments[name]
                )
        return self.function(**given)


@dataclass(frozen=True)
class ToolSettings:
    table: Mapping[str, Any]  # As the file's reader gives a tool's table.
    reads: Mapping[str, Rule]  # Each is served as an unlisted tool of this name.
    on_errors: Mapping[str, Rule]
    undo: Rule | None = None  # It is served as the unlisted tool `NAME:undo`.


def read(name: str, given: Mapping[str, Any], tool: Signature | None) -> ToolSettings:
    """Raises UsageError."""
    written = {key: value for key, value in given.items() if value is not None}
    settle, reads, on_errors = written.pop("settle", None), {}, {}
    for setting in filter(lambda it: callable(written.get(it)), _READS):
        reads[own := f"{name}:{setting}"] = Rule(setting, written[setting], tool, ["operation"])
        written[setting] = _check(own, setting)
    if settle is not None:
        if not isinstance(written.get("reconcile"), Mapping):
            raise UsageError(f"{name}: `settle` goes with `reconcile`")
        written["reconcile"] = {**written["reconcile"], "settle": settle}
    for setting in filter(lambda it: callable(written.get(it)), _ON_ERRORS):
        on_errors[setting] = _at_once(Rule(setting, written.pop(setting), tool, ["error"]))
    undo = None
    if callable(written.get("undo")):
        if tool is None:
            raise UsageError(f"{name}: only a decorated function takes a function for `undo`")
        undo = Rule("undo", written["undo"], tool, ["result", "operation"])
        written["undo"] = _undo_rule(name, undo)
    try:
        data = {setting: _as_data(setting, value, tool) for setting, value in written.items()}
        return ToolSettings(Reader().read(schema.TOOL, data, ()), reads, on_errors, undo)
    except Invalid as fault:
        raise UsageError(f"{name}: {dotted(fault.place)}: {fault.cause}") from None


def operation_in(variables: Variables) -> CurrentOperation:
    return CurrentOperation(**variables["operation"])


def _check(tool: str, setting: str) -> dict[str, Any]:
    """A function gives nothing or False for "no". The answer to "yes" is the lost write's."""
    arguments = {"args": "{{ args }}", "operation": "{{ operation }}"}
    check = {"tool": tool, "arguments": arguments, "done": "result.structuredContent.holds"}
    return check | ({"result": "result.structuredContent.answer"} if setting == "reconcile" else {})


def _undo_rule(name: str, rule: Rule) -> dict[str, Any]:
    arguments = {"args": "{{ args }}", "operation": "{{ operation }}"}
    if not rule.takes("result"):
        return {"tool": name + UNDO, "arguments": arguments}
    arguments["result"] = "{{ result }}"
    return {"tool": name + UNDO, "arguments": arguments, "when": "result != null"}


def for_undo(table: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a function's undo. It takes the locks that the function took."""

    def of_write(lock: Template) -> Computed:
        return Computed(str(lock.source), lambda variables: lock.render(variables["args"]))

    return {"locks": tuple(map(of_write, table.get("locks") or ()))}


def _at_once(rule: Rule) -> Rule:
    if rule.is_async:
        raise UsageError(f"`{rule.name}` must decide at once, so it cannot be async")
    return rule


def _as_data(setting: str, value: Any, tool: Signature | None) -> Any:
    if isinstance(value, Mapping):
        return {key: _as_data(setting, item, tool) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [_as_data(setting, item, tool) for item in value]
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, Decimal):
        return f"{value:f}"
    if not callable(value):
        return value
    rule = _at_once(Rule(setting, value, tool))

    def compute(variables: Variables) -> Any:
        try:
            return plain(Raw(as_json(rule(variables["args"]))))
        except Exception:
            log.exception("The function for `%s` failed", setting)
            raise

    return Computed(rule.name, compute)
