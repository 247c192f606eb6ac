"""What a run does next, decided from what its steps did. No I/O and no clock.

Each decision touches only a step and those that need it, so its cost is the same in any plan.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import Struct, structs

from onceward.core.expressions import Condition, ExpressionError, Template
from onceward.core.operation import ACTIVE, Code, Lock, State
from onceward.core.text import MASK, one_line, timestamp
from onceward.core.undo import Compensation
from onceward.ledger.operations.records import Stored
from onceward.ledger.runs.plan_runs import Trace
from onceward.plans.checker import items_of
from onceward.plans.model import (
    ITEM_NAMES,
    Expression,
    Plan,
    Step,
    StepReport,
    StepState,
    fields,
    group_of,
)
from onceward.protocol.rawjson import items, members, plain, string


class Start(Struct, frozen=True):
    """Call a tool, or join the call that is on record."""

    step: Step
    arguments: dict[str, Any]
    wants_approval: bool = False
    polls: int = 0  # How many times the step has been polled before this call.


class Sleep(Struct, frozen=True):
    step: Step


class Skip(Struct, frozen=True):
    step: Step


class Fail(Struct, frozen=True):
    step: Step
    cause: str


class Pause(Struct, frozen=True):
    reason: str
    blocker: str | None = None  # An unknown operation.
    fenced: tuple[Lock, ...] = ()  # Or locks, one of which is fenced by an unknown operation.
    stuck: str | None = None  # Or a step whose undo failed.


Action = Start | Sleep | Skip | Fail | Pause

# A step with `for_each` has the first of these states that any of its items has.
_TELLING = (
    *(StepState.UNKNOWN, StepState.UNDO_UNKNOWN, StepState.NOT_UNDONE, StepState.UNDOING),
    *(StepState.FAILED, StepState.RUNNING, StepState.UNDONE),
)


class Schedule:
    def __init__(self, plan: Plan, inputs: Mapping[str, Any], traces: Mapping[str, Trace]) -> None:
        self._plan, self._inputs, self._traces = plan, inputs, traces
        self.reports = {step.id: StepReport(step.id, step.tool, step.needs) for step in plan.steps}
        self._steps = {step.id: step for step in plan.steps}
        self._items: dict[str, list[Any]] = {}  # Of each step with `for_each` that has begun.
        self._unmet = {step.id: len(step.needs) for step in plan.steps}
        self._dependents: dict[str, list[Step]] = {step.id: [] for step in plan.steps}
        for step in plan.steps:
            for need in step.needs:
                self._dependents[need].append(step)

    def begin(self) -> list[Action]:
        """The first actions. Steps that the ledger shows as finished are passed over."""
        return self._enter(deque(step for step in self._plan.steps if not step.needs))

    def after(self, start: Start, stored: Stored) -> list[Action]:
        """The next actions, given the outcome of a step's call."""
        ready: deque[Step] = deque()
        if action := self._judge(start.step, stored, start.polls, ready):
            return [action]
        return self._enter(ready)

    def after_sleep(self, step: Step) -> list[Action]:
        self.note(step, StepState.SUCCEEDED)
        self._release(step, ready := deque[Step]())
        return self._enter(ready)

    def step(self, step_id: str) -> Step | None:
        """Also an item that `begin` did not reach, as when a late answer failed an earlier step."""
        group = self._steps.get(group_of(step_id))
        if step_id not in self._steps and group:
            return self._add_item(group, int(step_id.partition(".")[2]))
        return self._steps.get(step_id)

    def in_order(self) -> Iterator[StepReport]:
        """Every report, with each step's items after it."""
        by_group: dict[str, list[StepReport]] = {}
        for report in self.reports.values():
            by_group.setdefault(group_of(report.id), []).append(report)
        for group, *its_items in by_group.values():
            states = {item.state for item in its_items}
            state = next((each for each in _TELLING if each in states), group.state)
            needs = (its_items[-1].id,) if its_items else group.needs  # It ends when they have.
            yield from (structs.replace(group, state=state, needs=needs), *its_items)

    def _enter(self, ready: deque[Step]) -> list[Action]:
        actions = []
        while ready:
            step = ready.popleft()
            trace = self._traces.get(step.id) or Trace()
            if trace.has_slept:
                self.note(step, StepState.SUCCEEDED)
                self._release(step, ready)
                continue
            if trace.call and _is_final(trace.call):
                action = self._judge(step, trace.call, trace.polls, ready)
            else:
                action = self._start(step, trace, ready)
            actions += [action] if action else []
        return actions

    def _start(self, step: Step, trace: Trace, ready: deque[Step]) -> Action | None:
        try:
            if trace.call:
                self._note_call(step, trace.call)
            elif trace.wakes_at is not None:
                self.note(step, StepState.RUNNING, f"It sleeps until {timestamp(trace.wakes_at)}")
            elif step.when and not _is_for_items(step) and not self._holds(step.when, step):
                self.note(step, StepState.SKIPPED, f"`{step.when.source}` is false")
                self._release(step, ready)
                return Skip(step)
            if step.sleep:
                return Sleep(step)
            if step.for_each:
                self._items[step.id] = items_of(step.for_each, self._variables(step.for_each, step))
                self._enter_item(step, 0, ready)
                return None
            approve = step.approve
            approve = approve if isinstance(approve, bool) else self._holds(approve, step)
            arguments = self._arguments(step.arguments, step)
            return Start(step, arguments, approve and not trace.polls, trace.polls)
        except ExpressionError as fault:
            return self._fail(step, str(fault))

    def _enter_item(self, group: Step, index: int, ready: deque[Step]) -> None:
        """The next item or, after the last, the steps that follow."""
        count = len(self._items[group.id])
        if index < count:
            self.note(group, StepState.RUNNING)
            ready.append(self._add_item(group, index))
        else:
            results = [self.reports[f"{group.id}.{each}"].result for each in range(count)]
            self.note(
                group, StepState.SUCCEEDED, f"{count} item{'s' * (count != 1)}", result=results
            )
            self._release(group, ready)

    def _add_item(self, group: Step, index: int) -> Step:
        step = self._steps[f"{group.id}.{index}"] = structs.replace(
            group,
            id=f"{group.id}.{index}",
            needs=(f"{group.id}.{index - 1}",) if index else group.needs,
            when=group.when if _is_for_items(group) else None,
            for_each=None,
            group=group.id,
            index=index,
            item=self._items.get(group.id, [])[index : index + 1],
        )
        self.reports[step.id] = StepReport(step.id, step.tool, step.needs)
        return step

    def _judge(self, step: Step, stored: Stored, polls: int, ready: deque[Step]) -> Action | None:
        report, operation = self._note_call(step, stored), stored.operation
        if pause := pause_for(f"Step {step.id}", stored):
            return pause
        if report.state is not StepState.SUCCEEDED or operation.code:
            return self._fail(step, report.detail)
        try:
            if step.until and not self._holds(step.until, step):
                self.note(step, StepState.RUNNING, f"`{step.until.source}` is still false")
                return Start(step, self._arguments(step.arguments, step), polls=polls + 1)
            if step.expect and not self._holds(step.expect, step):
                return self._fail(step, f"`{step.expect.source}` is false")
        except ExpressionError as fault:
            lost = "" if stored.answer else "it happened, but its answer was lost. "
            return self._fail(step, f"{lost}{fault}")
        self._release(step, ready)
        return None

    def _release(self, step: Step, ready: deque[Step]) -> None:
        if step.group:
            self._enter_item(self._steps[step.group], step.index + 1, ready)
        for dependent in self._dependents.get(step.id, ()):
            self._unmet[dependent.id] -= 1
            if not self._unmet[dependent.id]:
                ready.append(dependent)

    def _fail(self, step: Step, cause: str) -> Fail:
        self.note(step, StepState.FAILED, cause)
        return Fail(step, f"Step {step.id} failed: {cause}")

    def note(self, step: Step, state: StepState, detail: str = "", **more: Any) -> StepReport:
        report = structs.replace(self.reports[step.id], state=state, detail=detail, **more)
        self.reports[step.id] = report
        return report

    def _note_call(self, step: Step, stored: Stored) -> StepReport:
        operation = stored.operation
        state = StepState.RUNNING if operation.state in ACTIVE else StepState(operation.state)
        return self.note(
            step, state, explain(stored), operation=operation.id, result=result_of(stored)
        )

    def _variables(self, expression: Expression, own: Step) -> dict[str, Any]:
        """Only the steps that it names, since CEL copies all that it is given."""
        reports = (self.reports[name] for name in fields(expression, "steps") if name)
        steps = {
            report.id: {"result": report.result, "skipped": report.state is StepState.SKIPPED}
            for report in reports
        }
        seen = {"inputs": self._inputs, "steps": steps, "result": self.reports[own.id].result}
        return seen | {"item": own.item[0], "index": own.index} if own.item else seen

    def _holds(self, condition: Condition, own: Step) -> bool:
        return condition.holds(self._variables(condition, own))

    def _arguments(self, template: Template, own: Step) -> dict[str, Any]:
        arguments = template.render(self._variables(template, own))
        if not isinstance(arguments, dict):
            raise ExpressionError("its arguments must come out as a mapping")
        return arguments

    def to_undo(self) -> list[Step]:
        """After `begin`: the steps whose effect still stands and has an undo, the latest first."""
        left = []
        for step_id, trace in reversed(list(self._traces.items())):
            step = self.step(step_id)
            has_succeeded = trace.call and trace.call.operation.state is State.SUCCEEDED
            if not (step and step.undo and has_succeeded):
                continue
            if trace.undo_skipped:
                self.note(step, StepState.NOT_UNDONE, "Its undo was skipped")
                continue
            if trace.undo:
                self.note_undo(step, trace.undo)
            if self.reports[step.id].state is not StepState.UNDONE and self._needs_undo(step):
                left.append(step)
        return left

    def _needs_undo(self, step: Step) -> bool:
        try:
            return not (step.undo and step.undo.when) or self._holds(step.undo.when, step)
        except ExpressionError:
            return True  # `compensation` then says why a person is needed.

    def compensation(self, step: Step) -> Compensation | None:
        """By the step's own `undo`. None if there is nothing to undo. Raises ExpressionError."""
        assert step.undo is not None
        parts: list[Expression | Template | None] = [step.undo.when, step.undo.arguments]
        for part in filter(None, parts):
            for name in (*fields(part, "steps"), step.id if "result" in part.names else None):
                call = trace.call if (trace := self._traces.get(name or "")) else None
                if call and call.operation.answered and call.answer is None:
                    raise ExpressionError(f"the result of step {name} was dropped or erased")
        if step.undo.when and not self._holds(step.undo.when, step):
            return None
        read = fields(step.undo.arguments, "inputs")
        for name, declared in self._plan.inputs.items():
            if declared.secret and self._inputs[name] == MASK and (name in read or None in read):
                raise ExpressionError(f"it needs the secret input {name} again")
        return Compensation(step.undo.tool, self._arguments(step.undo.arguments, step))

    def note_undo(self, step: Step, stored: Stored) -> StepReport:
        state = stored.operation.state
        if state is State.SUCCEEDED:
            return self.note(step, StepState.UNDONE)
        shown = StepState.UNDOING if state in ACTIVE else StepState.NOT_UNDONE
        shown = StepState.UNDO_UNKNOWN if state is State.UNKNOWN else shown
        return self.note(step, shown, f"Its undo is {state}: {explain(stored)}")


def _is_for_items(step: Step) -> bool:
    """Whether its `when` is asked of each item, and not once of the whole step."""
    return bool(step.for_each and step.when and step.when.names.intersection(ITEM_NAMES))


def _is_final(stored: Stored) -> bool:
    """A call that had no effect is made again on resuming, unless a person stopped it."""
    operation = stored.operation
    if operation.state is State.ABORTED:
        return operation.code is Code.DENIED or operation.stopped_by is not None
    return operation.state in (State.SUCCEEDED, State.FAILED)


def pause_for(subject: str, stored: Stored) -> Pause | None:
    """The pause needed if the call's outcome is unknown, or an unknown write fences its lock."""
    operation = stored.operation
    if operation.state is State.UNKNOWN or (operation.state in ACTIVE and operation.is_write):
        reason = f"{subject} may or may not have happened: operation {operation.id} must be settled"
        return Pause(reason, operation.id)
    if operation.code is Code.RESOURCE_IN_DOUBT:
        return Pause(f"{subject} was not sent. {operation.detail}", fenced=operation.locks)
    return None


def result_of(stored: Stored) -> Any:
    answer = stored.answer
    return {"isError": False, **plain(answer.body)} if answer and not answer.is_error else None


def explain(stored: Stored) -> str:
    operation, answer = stored.operation, stored.answer
    if operation.code:
        return f"{operation.code}: {operation.detail}"
    if answer is None:
        return operation.detail
    if answer.is_error:
        return one_line(answer.error_message)
    if operation.state is not State.FAILED:
        return ""
    texts = (string(members(block).get("text")) for block in items(answer.body.get("content")))
    return one_line(" ".join(filter(None, texts))) or operation.detail
