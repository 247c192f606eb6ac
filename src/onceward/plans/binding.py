"""Finds the tools that a plan names, and checks its steps against their rules."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from onceward.config.errors import Invalid, Place
from onceward.core import permission
from onceward.core.callers import Caller
from onceward.core.expressions import Template
from onceward.core.operation import Effect
from onceward.engine import Backend
from onceward.engine.decisions import Refused
from onceward.ledger.runs.plan_runs import Binding
from onceward.plans.checker import suggestion
from onceward.plans.model import Plan, Step, Undo, fields
from onceward.protocol.jsonrpc import RpcError
from onceward.upstream.exchange import Origin


class Router(Protocol):
    """Knows the names under which tools are offered."""

    @property
    def backends(self) -> Sequence[Backend]: ...

    async def find_tool(self, name: str, origin: Origin) -> tuple[Backend, str]: ...


async def bind(
    plan: Plan, inputs: Mapping[str, Any], router: Router, origin: Origin
) -> tuple[dict[str, Binding], list[Invalid], Refused | None]:
    """Returns each tool's binding, the plan's faults, and a refusal if a server is down."""
    uses: list[tuple[Place, Step | Undo]] = [
        (("steps", index, *part), use)
        for index, step in enumerate(plan.steps)
        for part, use in (((), step), (("undo",), step.undo))
        if use and use.tool
    ]
    names = list(dict.fromkeys(use.tool for _, use in uses))
    found = await asyncio.gather(
        *(_find(name, router, origin) for name in names), return_exceptions=True
    )
    tools = dict(zip(names, found, strict=True))
    faults: list[Invalid] = []
    bindings, refusal = {}, None
    for place, use in uses:
        match tools[use.tool]:
            case (backend, tool, effect):
                bindings[use.tool] = Binding(backend.name, backend.fingerprint, tool)
                faults += _rule_faults(use, place, backend, tool, effect, origin.caller)
                faults += _redaction_faults(plan, inputs, use, place, backend.policy(tool).redact)
            case None:
                hint = suggestion(use.tool, _offered(router, origin))
                faults.append(Invalid((*place, "tool"), f"there is no tool `{use.tool}`{hint}"))
            case Refused() as down:
                refusal = down
            case BaseException() as fault:
                raise fault
    return bindings, faults, refusal


async def _find(name: str, router: Router, origin: Origin) -> tuple[Backend, str, Effect] | None:
    try:
        backend, tool = await router.find_tool(name, origin)
    except RpcError:
        return None
    connection = backend.server.connection(origin)
    catalog = connection.current_catalog or await asyncio.shield(connection.list_tools({}))
    if catalog.fault:
        raise Refused(f"Cannot look up the tool {name}: {catalog.fault.error_message}")
    listed = catalog.tools.get(tool)
    return (backend, tool, backend.effect(tool, listed)) if listed else None


def _offered(router: Router, origin: Origin) -> list[str]:
    catalogs = ((backend, backend.server.connection(origin).catalog) for backend in router.backends)
    return [
        t.settings.prefix + name for t, catalog in catalogs if catalog for name in catalog.tools
    ]


def _rule_faults(
    use: Step | Undo, place: Place, backend: Backend, tool: str, effect: Effect, caller: Caller
) -> Iterator[Invalid]:
    policy = backend.policy(tool)
    if permission.is_always_denied(policy, tool, effect, caller):
        yield Invalid((*place, "tool"), f"the configuration does not allow `{use.tool}`")
    if isinstance(use, Step) and use.until and effect is not Effect.READ:
        yield Invalid((*place, "until"), f"only a read can be polled, and `{use.tool}` is not one")
    if isinstance(use, Step) and use.undo and not (use.undo.tool or policy.undo):
        yield Invalid((*place, "undo"), f"`{use.tool}` has no `undo` rule in the configuration")


def _redaction_faults(
    plan: Plan, inputs: Mapping[str, Any], use: Step | Undo, place: Place, redact: Sequence[str]
) -> Iterator[Invalid]:
    if not redact:
        return
    stored = {name: value for name, value in inputs.items() if not plan.inputs[name].secret}
    read = [
        stored if name is None else stored.get(name) for name in fields(use.arguments, "inputs")
    ]
    within_inputs = (name for name in _names_in(read) if name in redact)
    for name in dict.fromkeys([*_exposed(plan, use.arguments.source, redact), *within_inputs]):
        cause = f"`{name}` is redacted, but a plan is stored; take it from a `secret` input"
        yield Invalid((*place, "arguments"), cause)


def _names_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _names_in(item)


def _exposed(plan: Plan, source: Any, redact: Sequence[str]) -> Iterator[str]:
    """The redacted arguments whose values the stored plan or its stored inputs would show."""
    if isinstance(source, list | tuple):
        for item in source:
            yield from _exposed(plan, item, redact)
    for name, value in source.items() if isinstance(source, dict) else ():
        if name not in redact:
            yield from _exposed(plan, value, redact)
            continue
        template = Template(value)
        read = [plan.inputs.get(each or "") for each in fields(template, "inputs")]
        if not (template.names and all(declared and declared.secret for declared in read)):
            yield name
