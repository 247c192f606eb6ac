"""Holds a server's rules against its tools' schemas, so that a slip shows before an outage does."""

from collections.abc import Iterator, Mapping
from typing import Any

from onceward.config.errors import nearest
from onceward.core.expressions import Expression, Template, paths_read
from onceward.core.operation import Effect
from onceward.core.policy import Check, Policy, Read
from onceward.doctor.findings import Finding, Level
from onceward.engine.servers import Backend
from onceward.protocol.rawjson import plain
from onceward.upstream.catalog import Tool

# A rule reads `cannot_tell` on purpose, to leave a write unknown.
_OF_RESULT = ("content", "structuredContent", "isError", "_meta", "cannot_tell")
_RENAME = "Correct the name"

Slip = tuple[Level, str, str, str]  # With its code, its cause and its fix.


def judge(backend: Backend, tools: Mapping[str, Tool]) -> Iterator[Finding]:
    """A rule that many tools share is reported once, with all of them."""
    found: dict[Slip, dict[str, None]] = {}
    for name in tools:
        for slip in _Review(backend, tools, name).slips():
            found.setdefault(slip, {})[name] = None
    for (level, code, cause, fix), names in found.items():
        yield Finding(level, code, cause, fix, tuple(names))


class _Review:
    """Of one tool's rules."""

    def __init__(self, backend: Backend, tools: Mapping[str, Tool], name: str) -> None:
        self._backend, self._tools, self._name = backend, tools, name
        self._policy: Policy = backend.policy(name)

    def slips(self) -> Iterator[Slip]:
        policy = self._policy
        yield from self._check("`reconcile`", policy.reconcile)
        yield from self._check("`require`", policy.require)
        first = next(iter(policy.reads_before), None)
        for rule in policy.undo:
            yield from self._read("`undo.before`", rule.before)
            yield from self._check("`undo.require`", rule.require)
            yield from self._call("`undo`", rule.tool, rule.arguments) if rule.tool else ()
            undoing = self._tools.get(name := rule.tool or "")
            if undoing and self._backend.effect(name, undoing) is Effect.READ:
                cause = f"`undo` calls `{name}`, which is a read, and so takes nothing back"
                yield Level.FAULT, "undo_reads", cause, "Name the tool that takes the write back"
            parts: list[Expression | Template | None] = [rule.when, rule.arguments]
            for part in filter(None, parts):
                yield from self._own_arguments("`undo`", part)
                yield from self._fields("`undo`", part, "result", self._name)
            for part in rule.expressions() if (read := rule.before or first) else ():
                yield from self._fields("`undo`", part, "before", read.tool if read else "")

    def _check(self, rule: str, check: Check | None) -> Iterator[Slip]:
        yield from self._read(rule, check)
        for part in filter(None, (check.done, check.result)) if check else ():
            yield from self._own_arguments(rule, part)
            yield from self._fields(rule, part, "result", check.tool if check else "")

    def _read(self, rule: str, read: Read | Check | None) -> Iterator[Slip]:
        if read is None:
            return
        yield from self._call(rule, read.tool, read.arguments)
        yield from self._own_arguments(rule, read.arguments)
        tool = self._tools.get(read.tool)
        if tool and self._backend.effect(read.tool, tool) is not Effect.READ:
            cause = f"{rule} looks with `{read.tool}`, which is no read, and would run unrecorded"
            fix = 'Look with another tool. If it only reads, give it `effect = "read"`'
            yield Level.FAULT, "rule_writes", cause, fix

    def _call(self, rule: str, name: str, arguments: Template) -> Iterator[Slip]:
        if name not in self._tools:
            cause = f"{rule} calls `{name}`, which the server does not have"
            yield Level.FAULT, "unknown_tool", cause, _hint(name, self._tools)
            return
        schema, given = self._schema(name, "inputSchema"), arguments.source
        if not isinstance(given, dict):
            return
        known = _closed_properties(schema)
        for each in (it for it in given if known is not None and it not in known):
            cause = f"{rule} gives `{name}` the argument `{each}`, which it does not take"
            yield Level.FAULT, "rule_arguments", cause, _hint(each, known or {})
        required, filled_in = schema.get("required"), self._backend.policy(name).key_argument
        for each in required if isinstance(required, list) else ():
            if isinstance(each, str) and each not in given and each != filled_in:
                cause = f"{rule} does not give `{name}` its required argument `{each}`"
                yield Level.FAULT, "rule_arguments", cause, "Add it to the rule's `arguments`"

    def _own_arguments(self, rule: str, part: Expression | Template) -> Iterator[Slip]:
        """Only a warning, since a caller may pass what the schema leaves out."""
        schema = self._schema(self._name, "inputSchema")
        for path in _paths(part, "args"):
            if path[:1] != (self._policy.key_argument,) and (gap := _gap(schema, path)):
                cause = f"{rule} reads `args.{'.'.join(gap[0])}`, which the tool's schema lacks"
                yield Level.WARNING, "rule_field", cause, gap[1]

    def _fields(
        self, rule: str, part: Expression | Template, variable: str, name: str
    ) -> Iterator[Slip]:
        properties: dict[str, Any] = {field: {} for field in _OF_RESULT}
        properties["structuredContent"] = self._schema(name, "outputSchema")
        for path in _paths(part, variable):
            if gap := _gap({"properties": properties}, path):
                cause = (
                    f"{rule} reads `{variable}.{'.'.join(gap[0])}`, which `{name}` does not give"
                )
                yield Level.FAULT, "rule_field", cause, gap[1]

    def _schema(self, name: str, kind: str) -> dict[str, Any]:
        schema = plain(tool.fields.get(kind)) if (tool := self._tools.get(name)) else None
        return schema if isinstance(schema, dict) else {}


def _paths(part: Expression | Template, variable: str) -> Iterator[tuple[str, ...]]:
    for source in part.expressions if variable in part.names else ():
        yield from paths_read(source, variable)


def _gap(schema: Any, path: tuple[str, ...]) -> tuple[tuple[str, ...], str] | None:
    """The start of the path up to the first field that the schema lacks, and a hint."""
    for depth, name in enumerate(path):
        if (known := _closed_properties(schema)) is None:
            return None
        if name not in known:
            return path[: depth + 1], _hint(name, known)
        schema = known[name]
    return None


def _closed_properties(schema: Any) -> dict[str, Any] | None:
    """None unless the schema lists them all, as far as can be told."""
    if not (isinstance(schema, dict) and isinstance(known := schema.get("properties"), dict)):
        return None
    more = schema.get("additionalProperties")
    is_open = more is not False and (more is not None or not known)
    widening = {"patternProperties", "allOf", "anyOf", "oneOf", "$ref", "if"}
    return None if is_open or widening & schema.keys() else known


def _hint(name: str, known: Mapping[str, Any]) -> str:
    return f"{_RENAME}. The nearest is `{nearest(name, known)}`" if known else "Remove it"
