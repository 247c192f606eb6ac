"""What needs a person. Notifications, `status` and the console all go by this."""

from enum import StrEnum

from onceward.core.operation import Operation, Pause, State

DOWN_FOR = 30.0  # A server that is down for less, as in a restart, is nobody's business.


class Need(StrEnum):
    """The values are the types of events."""

    APPROVAL = "operation.waiting"
    UNKNOWN = "operation.unknown"
    CONFLICT = "operation.conflict"
    PLAN_PAUSED = "plan.paused"
    PLAN_ORPHANED = "plan.orphaned"
    AGENT_PAUSED = "agent.paused"
    AGENT_ORPHANED = "agent.orphaned"
    BUDGET_SPENT = "budget.spent"
    SERVER_DOWN = "server.down"

    @property
    def subject(self) -> str:
        return self.partition(".")[0]

    @property
    def standing(self) -> str:
        """A word for its subject's state. An orphan is on record as running, which it is not."""
        word = self.partition(".")[2]
        return "interrupted" if word == "orphaned" else word

    def page(self, subject: str) -> str:
        """Where the console shows it."""
        if self is Need.APPROVAL:
            return f"approvals/{subject}"
        section = "calls" if self.subject == "operation" else f"{self.subject}s"
        return section if self.subject in ("budget", "server") else f"{section}/{subject}"


HEADLINES = {
    Need.APPROVAL: "A call waits for approval",
    Need.UNKNOWN: "A write may or may not have happened",
    Need.CONFLICT: "A late answer contradicts what was recorded",
    Need.PLAN_PAUSED: "A plan's run is paused",
    Need.PLAN_ORPHANED: "A plan's run has lost its process",
    Need.AGENT_PAUSED: "An agent's run is paused",
    Need.AGENT_ORPHANED: "An agent's run has lost its process",
    Need.BUDGET_SPENT: "A budget is spent",
    Need.SERVER_DOWN: "A server stays down",
}


def of_operation(operation: Operation) -> Need | None:
    if operation.pause is Pause.APPROVAL:
        return Need.APPROVAL
    # A served plan's own call is settled by its run, which has needs of its own.
    is_open = operation.state is State.UNKNOWN and not operation.is_plan_call
    return Need.UNKNOWN if is_open else None
