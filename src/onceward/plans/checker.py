"""Finds every fault of a plan that shows without a server. No I/O."""

import graphlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from msgspec import UNSET, structs

from onceward.config.errors import Invalid, Place, nearest
from onceward.core.expressions import ExpressionError, Template, Variables
from onceward.plans import shape
from onceward.plans.inputs import mismatch
from onceward.plans.model import ITEM_NAMES, Expression, Plan, Step, fields, group_of

MAX_STEPS = 10_000
_SECRET_TYPES = (None, "string")
_OF_CALLS = (
    *("tool", "arguments", "for_each", "expect", "undo"),
    *("deadline", "approve", "approvers", "until"),
)
_SEES_RESULT = ("expect", "until", "undo")


def compile_plan(data: Mapping[str, Any]) -> tuple[Plan, list[Invalid]]:
    """If there are faults, the plan is only what could be read of it, and must not be run."""
    faults: list[Invalid] = []
    given = data.get("steps")
    if isinstance(given, list | tuple) and not 0 < len(given) <= MAX_STEPS:
        faults.append(Invalid(("steps",), f"a plan has from 1 to {MAX_STEPS} steps"))
    read = shape.read(shape.PLAN, data, (), faults)
    steps: list[Step] = []
    for index, step in enumerate(read.get("steps", ())):
        written = data["steps"][index] if step else {}
        step, is_read = step or Step(), step is not None
        needs = step.needs if "needs" in written else [earlier.id for earlier in steps[-1:]]
        steps.append(structs.replace(step, needs=tuple(dict.fromkeys(filter(None, needs)))))
        faults += _mixture_faults(written, ("steps", index)) if is_read else ()
    plan = Plan(
        read.get("name", ""),
        read.get("description", ""),
        {name: one or shape.INPUT.build() for name, one in read.get("inputs", {}).items()},
        tuple(filter(None, read.get("locks", ()))),
        tuple(steps),
    )
    return plan, [*faults, *_input_faults(plan), *_graph_faults(plan), *_reference_faults(plan)]


def _mixture_faults(written: Mapping[str, Any], place: Place) -> Iterator[Invalid]:
    if "every" in written and "until" not in written:
        yield Invalid((*place, "every"), "it needs an `until` beside it")
    if written.get("sleep") is not None:
        for name in (name for name in written if name in _OF_CALLS):
            yield Invalid((*place, name), "a step with `sleep` makes no call")
    elif written.get("tool") is None:
        yield Invalid(place, "`tool` is missing")


def items_of(for_each: Template, variables: Variables) -> list[Any]:
    """Raises ExpressionError."""
    if not isinstance(items := for_each.render(variables), list):
        raise ExpressionError("its `for_each` must come out as a list")
    if len(items) > MAX_STEPS:
        raise ExpressionError(
            f"its `for_each` has {len(items):,} items, and {MAX_STEPS:,} is the most"
        )
    return items


def item_faults(plan: Plan, inputs: Mapping[str, Any]) -> Iterator[Invalid]:
    """A list that the inputs alone decide is refused before the plan's first call."""
    for index, step in enumerate(plan.steps):
        try:
            if step.for_each and not step.when and step.for_each.names <= {"inputs"}:
                items_of(step.for_each, {"inputs": inputs})
        except ExpressionError as fault:
            yield Invalid(("steps", index, "for_each"), str(fault))


def suggestion(name: str, known: Collection[str]) -> str:
    return f"; the nearest is `{nearest(name, known)}`" if 0 < len(known) <= 1000 else ""


def _input_faults(plan: Plan) -> Iterator[Invalid]:
    for name, declared in plan.inputs.items():
        has_default = declared.default is not UNSET
        if declared.secret and (has_default or declared.enum or declared.type not in _SECRET_TYPES):
            yield Invalid(("inputs", name), "a secret input is a string, with no default or enum")
        elif has_default and (cause := mismatch(declared, declared.default)):
            yield Invalid(("inputs", name, "default"), cause)


def _graph_faults(plan: Plan) -> Iterator[Invalid]:
    first: dict[str, int] = {}
    for index, step in enumerate(plan.steps):
        if step.id and first.setdefault(step.id, index) != index:
            cause = f"`{step.id}` is already the id of steps[{first[step.id]}]"
            yield Invalid(("steps", index, "id"), cause)
    for index, step in enumerate(plan.steps):
        for need in step.needs:
            if need not in first:
                cause = f"there is no step `{need}`{suggestion(need, first)}"
                yield Invalid(("steps", index, "needs"), cause)
    for cycle in _order(plan)[1]:
        cause = f"these steps wait for each other: {' -> '.join(reversed(cycle))}"
        yield Invalid(("steps", first[cycle[0]], "needs"), cause)


def _order(plan: Plan) -> tuple[dict[str, list[str]], list[list[str]]]:
    """Each step's needs in topological order, and the cycles that had to be cut to sort them."""
    ids = {step.id for step in plan.steps}
    graph: dict[str, list[str]] = {}
    for step in plan.steps:
        graph.setdefault(step.id, [need for need in step.needs if need in ids])
    cycles: list[list[str]] = []
    while True:
        try:
            order = graphlib.TopologicalSorter(graph).static_order()
            return {step_id: graph[step_id] for step_id in order}, cycles
        except graphlib.CycleError as error:
            cycles.append(cycle := error.args[1])
            graph[cycle[1]].remove(cycle[0])


class Ancestry:
    """Which steps come before which. Ancestors are kept as bit sets, so a long chain is cheap."""

    def __init__(self, plan: Plan) -> None:
        graph, cycles = _order(plan)
        self._bits = {step_id: 1 << number for number, step_id in enumerate(graph)}
        self._before = dict.fromkeys(graph, -1 if cycles else 0)
        for step_id, needs in graph.items():
            for need in needs:
                self._before[step_id] |= self._before[need] | self._bits[need]

    def precedes(self, earlier: str, later: str) -> bool:
        return bool(self._before[later] & self._bits[earlier])


def _reference_faults(plan: Plan) -> Iterator[Invalid]:
    ancestry, ids = Ancestry(plan), dict.fromkeys(step.id for step in plan.steps)
    for index, lock in enumerate(plan.locks):
        yield from _variable_faults(plan, lock, ("locks", index), ("inputs",))
    for index, step in enumerate(plan.steps):
        for part, expression in step.expressions():
            place: Place = ("steps", index, *part)
            sees_result = part[0] in _SEES_RESULT
            known: tuple[str, ...] = ("inputs", "steps", *["result"] * sees_result)
            known += ITEM_NAMES if step.for_each and part[0] != "for_each" else ()
            yield from _variable_faults(plan, expression, place, known)
            for name in fields(expression, "steps"):
                if name is None:
                    yield Invalid(place, "name the step to read, as in `steps.ID.result`")
                elif name not in ids:
                    yield Invalid(place, f"there is no step `{name}`{suggestion(name, ids)}")
                elif not (ancestry.precedes(name, step.id) or (sees_result and name == step.id)):
                    cause = f"step `{name}` does not come before this one; add it to `needs`"
                    yield Invalid(place, cause)


def _variable_faults(
    plan: Plan, expression: Expression, place: Place, known: tuple[str, ...]
) -> Iterator[Invalid]:
    for name in sorted(expression.names.difference(known)):
        offered = ", ".join(f"`{variable}`" for variable in known)
        yield Invalid(place, f"there is no variable `{name}` here, only {offered}")
    for read in fields(expression, "inputs"):
        if read is not None and read not in plan.inputs:
            yield Invalid(place, f"there is no input `{read}`{suggestion(read, plan.inputs)}")
        elif place[-1] != "arguments" and any(
            declared.secret and read in (None, name) for name, declared in plan.inputs.items()
        ):
            yield Invalid(place, "only `arguments` may read a secret input")


def amendment_faults(old: Plan, new: Plan, started: Collection[str]) -> Iterator[Invalid]:
    """A step that has started is fixed, and so is every step before it, even a skipped one."""
    started = set(map(group_of, started))
    ancestry, after = Ancestry(old), {step.id: step for step in new.steps}
    for step in old.steps:
        is_fixed = step.id in started or any(ancestry.precedes(step.id, one) for one in started)
        if is_fixed and repr(after.get(step.id)) != repr(step):  # Expressions print their source.
            cause = f"step `{step.id}` has started, so it and its `needs` must stay as they are"
            yield Invalid(("steps",), cause)
